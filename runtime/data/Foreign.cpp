// Formats that are read through their own Python libraries, by python/data-scripts.
#include "ir/support/Error.h"
#include "runtime/data/Readers.h"
#include "runtime/files/Python.h"

#include <fstream>

namespace fusec::data {

std::vector<Source> convertInPython(const std::vector<Source> &files, const DataRequest &request) {
  if (files.empty())
    return {};
  TemporaryFolder folder;
  std::string paths;
  for (size_t i = 0; i < files.size(); ++i) {
    std::string input = folder / std::to_string(i);
    if (files[i].isOnDisk())
      std::filesystem::create_symlink(std::filesystem::absolute(files[i].path), input);
    else if (!(std::ofstream(input, std::ios::binary) << files[i].open()->takeRest() << std::flush))
      fail("cannot write {}; set TMPDIR to a folder with room for {}", input, files[i].path);
    paths += files[i].path + '\0';
  }
  writeFile(folder / "paths", paths);
  runPythonScripts("python/data-scripts/convert.py", folder,
                   {std::to_string(request.classes), request.options.labelColumn},
                   files.front().path + ": this format needs Python 3.10 or newer");
  std::vector<Source> converted = listArchive(memorySource(readFile(folder / "converted"), "", ""));
  for (Source &member : converted) {
    std::string name = member.name.substr(1); // The number of its file, then its name there.
    size_t digits = 0;
    const Source &file = files.at(std::stoul(name, &digits));
    name.erase(0, digits);
    member = identified({file.path + name, file.name + name, member.statedSize, member.open});
  }
  return converted;
}

} // namespace fusec::data
