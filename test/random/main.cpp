// fusec-random: compares random models on the back ends with the interpreter.
#include "runtime/device/Host.h"
#include "test/random/RandomFormula.h"
#include "test/random/Trials.h"

#include <llvm/Support/CommandLine.h>
#include <llvm/Support/raw_ostream.h>

#include <atomic>
#include <cstring>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

namespace fusec {
namespace {

namespace cl = llvm::cl;

cl::OptionCategory category("fusec-random options");
cl::opt<unsigned> firstSeed("first", cl::desc("The first seed (0)"), cl::cat(category));
cl::opt<unsigned> count("count", cl::desc("How many seeds (10)"), cl::init(10), cl::cat(category));
cl::list<std::string> deviceNames("devices", cl::CommaSeparated, cl::value_desc("cpu,host,cuda"),
                                  cl::desc("Where to run (all that there are)"), cl::cat(category));
cl::opt<unsigned> jobs("jobs", cl::desc("Seeds at a time (one per processor)"), cl::cat(category));
cl::opt<unsigned> timeLimit("timeout", cl::desc("Seconds for one seed (300)"), cl::init(300),
                            cl::cat(category));
cl::opt<bool> every("every", cl::desc("Each architecture and precision for each seed"),
                    cl::cat(category));
cl::opt<bool> shrinks("shrink", cl::desc("Make each failing model as small as it can be"),
                      cl::cat(category));
cl::opt<bool> formulas("formulas", cl::desc("Only check the gradients of random index formulas"),
                       cl::cat(category));
cl::opt<bool> onlyTiled("tiled", cl::desc("Only the trials that put every product on tiles"),
                        cl::cat(category));
cl::opt<bool> prints("print", cl::desc("Only print the models"), cl::cat(category));

/// A value that child processes share with their parent.
template <typename T> class Shared {
public:
  Shared() {
    void *address =
        mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED)
      throw std::bad_alloc();
    value.reset(new (address) T{}, [](T *mapped) { munmap(mapped, sizeof(T)); });
  }
  T *operator->() const { return value.get(); }

private:
  std::shared_ptr<T> value;
};

pid_t spawn(llvm::function_ref<void()> work) {
  llvm::outs().flush();
  pid_t child = fork();
  if (child < 0)
    fail("cannot start a process: {}", std::strerror(errno));
  if (child == 0) {
    work();
    llvm::outs().flush();
    _exit(0);
  }
  return child;
}

struct Failure {
  size_t trial;
  std::string message;
};

/// In a process of its own, so that a crash, a hang or a GPU's fault ends only this check.
std::optional<Failure> isolated(llvm::function_ref<Mismatch(size_t &trial)> check) {
  struct Outcome {
    size_t trial;
    char message[4096];
  };
  Shared<Outcome> outcome;
  pid_t child = spawn([&] {
    alarm(timeLimit);
    if (Mismatch mismatch = check(outcome->trial))
      mismatch->copy(outcome->message, sizeof outcome->message - 1);
  });
  int status = 0;
  waitpid(child, &status, 0);
  if (status != 0)
    return Failure{outcome->trial, WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited"};
  if (outcome->message[0] != '\0')
    return Failure{outcome->trial, outcome->message};
  return {};
}

std::vector<RandomModel> smallerThan(const RandomModel &model) {
  std::vector<RandomModel> smaller;
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    std::vector<uint64_t> &layers = smaller.emplace_back(model).layers;
    layers.erase(layers.begin() + static_cast<ptrdiff_t>(layer));
  }
  for (int RandomModel::*size :
       {&RandomModel::batch, &RandomModel::channels, &RandomModel::height, &RandomModel::width})
    if (model.*size > 1) {
      RandomModel &halved = smaller.emplace_back(model);
      halved.*size /= 2;
      halved.samples = std::min(halved.samples, halved.batch);
    }
  return smaller;
}

void shrink(RandomModel &model, uint64_t seed, const Trial &trial, std::string &message) {
  std::vector<RandomModel> candidates = smallerThan(model);
  for (size_t i = 0; i < candidates.size();) {
    auto failure = isolated([&](size_t &current) {
      return runTrials(candidates[i], seed, {&trial, 1}, current);
    });
    if (!failure) {
      ++i;
      continue;
    }
    model = candidates[i];
    message = failure->message;
    candidates = smallerThan(model);
  }
}

bool passes(uint64_t seed, const std::vector<std::string> &devices) {
  if (formulas) {
    std::string mismatch = checkRandomFormula(seed);
    if (!mismatch.empty())
      llvm::outs() << formatted("seed {} fails: {}\n", seed, mismatch);
    return mismatch.empty();
  }
  RandomModel model(seed);
  std::vector<Trial> trials = trialsFor(seed, devices, every);
  std::erase_if(trials, [](const Trial &trial) { return onlyTiled && !trial.tiled; });
  auto failure = isolated([&](size_t &current) { return runTrials(model, seed, trials, current); });
  if (!failure)
    return true;
  const Trial &trial = trials[std::min(failure->trial, trials.size() - 1)];
  if (shrinks)
    shrink(model, seed, trial, failure->message);
  llvm::outs() << formatted("seed {} fails on {} of {} samples with {}:\n{}\n\n{}\n", seed,
                            model.samples, model.batch, trial.description(), failure->message,
                            model.text());
  return false;
}

std::vector<std::string> chosenDevices() {
  std::vector<std::string> known{"cpu", "host", "cuda"};
  for (const std::string &name : deviceNames)
    if (!llvm::is_contained(known, name))
      fail("there is no device '{}'{}", name, suggestion(name, known));
  if (!deviceNames.empty())
    return deviceNames;
  // The driver does not survive a fork, so this process must not start it.
  auto noGpu = isolated([](size_t &) -> Mismatch {
    try {
      openCudaDevice();
      return {};
    } catch (const Error &error) {
      return error.what();
    }
  });
  if (noGpu) {
    llvm::outs() << "cuda is skipped: " << noGpu->message << "\n";
    known.pop_back();
  }
  return known;
}

int run() {
  if (prints) {
    for (uint64_t seed = firstSeed; seed < uint64_t{firstSeed} + count; ++seed)
      llvm::outs() << "# seed " << seed << "\n" << RandomModel(seed).text();
    return 0;
  }
  std::vector<std::string> devices = formulas ? std::vector<std::string>() : chosenDevices();
  struct Progress {
    std::atomic<unsigned> taken, passed;
  };
  Shared<Progress> progress;
  for (unsigned job = 0; job < (jobs > 0 ? jobs : static_cast<unsigned>(usableHostThreads()));
       ++job)
    spawn([&] {
      for (unsigned index = 0; (index = progress->taken++) < count;)
        progress->passed += passes(uint64_t{firstSeed} + index, devices) ? 1 : 0;
    });
  while (wait(nullptr) > 0) {
  }
  unsigned passed = progress->passed;
  llvm::outs() << formatted("{} passed, {} failed\n", passed, count - passed);
  return passed == count ? 0 : 1;
}

} // namespace
} // namespace fusec

int main(int argc, char **argv) {
  llvm::cl::HideUnrelatedOptions(fusec::category);
  if (!llvm::cl::ParseCommandLineOptions(argc, argv, "Tests fusec on random models\n",
                                         &llvm::errs()))
    return 2;
  try {
    return fusec::run();
  } catch (const std::exception &error) {
    llvm::errs() << error.what() << "\n";
    return 1;
  }
}
