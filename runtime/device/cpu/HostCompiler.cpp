#include "runtime/device/cpu/HostCompiler.h"

#include "ir/support/Error.h"
#include "runtime/device/Cache.h"
#include "runtime/device/Host.h"
#include "runtime/files/Files.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Program.h>

#include <fstream>

namespace fusec {

static std::vector<std::string> findCompiler() {
  std::string chosen = environment("CXX");
  llvm::SmallVector<llvm::StringRef> words;
  llvm::SplitString(chosen, words);
  if (!words.empty()) {
    std::vector<std::string> command(words.begin(), words.end());
    auto path = llvm::sys::findProgramByName(words[0]);
    if (!path || !llvm::sys::fs::can_execute(*path))
      fail("$CXX is '{}', which was not found; set it to a C++ compiler, or unset it", chosen);
    command[0] = *path;
    return command;
  }
  for (const char *name : {"c++", "g++", "clang++"})
    if (auto path = llvm::sys::findProgramByName(name))
      return {*path};
  fail("the CPU back end needs a C++ compiler, but none of c++, g++ and clang++ is on the PATH; "
       "install one (apt install g++), or set $CXX");
}

HostCompiler::HostCompiler() : command(findCompiler()), version(run({"--version"})) {}

std::string HostCompiler::description() const {
  return llvm::join(command, " ") + ": " + version.substr(0, version.find('\n'));
}

std::string HostCompiler::run(const std::vector<std::string> &arguments) const {
  std::vector<llvm::StringRef> words(command.begin(), command.end());
  words.insert(words.end(), arguments.begin(), arguments.end());
  TemporaryFolder scratch;
  std::string log = scratch / "log", problem;
  int status = llvm::sys::ExecuteAndWait(
      command[0], words, {}, {llvm::StringRef(""), llvm::StringRef(log), llvm::StringRef(log)}, 0,
      0, &problem);
  if (status < 0)
    fail("the C++ compiler {} did not finish: {}", command[0], problem);
  std::string output = readFile(log);
  if (status != 0)
    fail("the C++ compiler {} failed; $CXX chooses another one:\n{}", command[0],
         llvm::StringRef(output).take_front(4000).rtrim().str());
  return output;
}

SharedLibrary HostCompiler::compile(const std::string &source,
                                    const std::vector<std::string> &flags, bool &cached) const {
  std::vector<std::string> arguments = flags;
  arguments.insert(arguments.end(), {"-shared", "-fPIC", "-pipe"});
  // Tuned for AMD, GCC splits a chain of multiply-adds, although a tile has many such chains.
  if (version.find("Free Software Foundation") != std::string::npos)
    arguments.emplace_back("--param=avoid-fma-max-bits=0");
  Cache::Key key{"cpu",   source,           llvm::join(arguments, " "), llvm::join(command, " "),
                 version, hostCpuIdentity()};
  cached = true;
  std::string library = Cache::user().file(key, [&](const std::string &output) {
    cached = false;
    std::string input = output + ".cpp";
    if (!(std::ofstream(input) << source << std::flush))
      fail("cannot write '{}'; is the disk full?", input);
    arguments.insert(arguments.end(), {input, "-o", output});
    run(arguments);
  });
  return SharedLibrary(library);
}

} // namespace fusec
