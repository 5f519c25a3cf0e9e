// Times many schedules of training steps in one process, for tools/fit_costs.py:
//
//   fusec-time cuda|cpu MODEL SCHEDULE [MODEL SCHEDULE]...
//
// For each pair it prints a line of JSON, with the microseconds of the step and of each kernel.
#include "runtime/device/Parallel.h"
#include "runtime/device/Timing.h"
#include "runtime/train/LoadModel.h"
#include "runtime/train/StepTimer.h"

#include <llvm/Support/JSON.h>
#include <llvm/Support/raw_ostream.h>

namespace fusec {
namespace {

constexpr double secondsPerMeasurement = 0.004;
constexpr int rounds = 3;
constexpr int64_t mostSamples = 1024, mostValues = 1 << 24;

struct Job {
  Graph model;
  Plan plan;
  double stepMicroseconds = 0;
};

Job compileJob(Device &device, const char *modelPath, const char *schedulePath) {
  ScheduledProgram schedule = parseSchedule(readSource(schedulePath));
  verifySchedule(schedule);
  Job job{loadModel({readSource(modelPath)}).graph, lowerSchedule(schedule)};
  device.build(job.plan.module); // Into the cache.
  return job;
}

void withTimer(Device &device, const Job &job, llvm::function_ref<void(StepTimer &)> use) {
  DataRequest request = dataRequest(job.model);
  int64_t count = std::min(mostValues / (request.shape.size() + request.recordSize()), mostSamples);
  Samples samples = syntheticSamples(request, std::max(count, job.model.recipe.batch), 0);
  SampleStream stream(device, samples);
  StepTimer timer(device, job.plan, nullptr, stream, static_cast<int>(job.model.recipe.batch),
                  secondsPerMeasurement);
  use(timer);
}

void timeAll(Device &device, std::span<char *const> paths) {
  std::vector<Job> jobs(paths.size() / 2);
  inParallel(jobs.size(),
             [&](size_t i) { jobs[i] = compileJob(device, paths[2 * i], paths[2 * i + 1]); });
  // The profiler stays attached, so all the whole steps come first.
  for (Job &job : jobs)
    withTimer(device, job, [&](StepTimer &timer) {
      job.stepMicroseconds = median(interleave(std::array{&timer}, rounds)[0]);
    });
  for (const Job &job : jobs)
    withTimer(device, job, [&](StepTimer &timer) {
      KernelTimes times = timer.timeKernels(secondsPerMeasurement, /*profiler=*/true);
      llvm::json::Object kernels;
      for (size_t k = 0; k < times.microseconds.size(); ++k)
        kernels[job.plan.module.kernels[k].name] = times.microseconds[k];
      llvm::json::Object line{{"step_us", job.stepMicroseconds}, {"us", std::move(kernels)}};
      llvm::outs() << llvm::json::Value(std::move(line)) << "\n";
    });
}

} // namespace
} // namespace fusec

int main(int argc, char **argv) {
  std::string device = argc > 1 ? argv[1] : "";
  if (argc % 2 != 0 || (device != "cuda" && device != "cpu")) {
    llvm::errs() << "usage: fusec-time cuda|cpu MODEL SCHEDULE [MODEL SCHEDULE]...\n";
    return 2;
  }
  try {
    fusec::timeAll(*(device == "cuda" ? fusec::openCudaDevice() : fusec::openCpuDevice()),
                   {argv + 2, argv + argc});
  } catch (const std::exception &error) {
    llvm::errs() << error.what() << "\n";
    return 1;
  }
  return 0;
}
