// Sweeps, and their workers on a cluster.
#include "python/native/Model.h"
#include "runtime/sweep/Formats.h"
#include "runtime/sweep/Worker.h"
#include "runtime/sweep/answer/Answer.h"

#include <llvm/ADT/STLExtras.h>

#include <atomic>

namespace fusec::python {
namespace {

using namespace sweep;

/// The keys are listed in _core.pyi.
Request sweepRequest(ModelRequest model, const nb::kwargs &given) {
  auto read = [&]<typename T>(const char *key, T &field) { field = nb::cast<T>(given[key]); };
  Request request{std::move(model)};
  if (auto level = nb::cast<std::optional<int>>(given["precision"]))
    request.precision = static_cast<Precision>(*level);
  for (auto [name, values] : nb::cast<nb::dict>(given["vary"]))
    request.vary.push_back(
        {nb::cast<std::string>(name), nb::cast<std::vector<std::string>>(values)});
  for (const auto &[name, text] : nb::cast<Words>(given["baseline"]))
    request.baseline.push_back({name, text});
  for (const Weights &weights : nb::cast<std::vector<Weights>>(given["start"]))
    request.start.push_back(std::make_shared<SavedTensors>(toSaved(weights)));
  if (nb::cast<bool>(given["partial"]))
    request.options.loadedPart.emplace();
  read("draws", request.draws);
  read("seeds", request.seeds);
  read("seed", request.firstSeed);
  read("shuffle", request.options.shuffle);
  read("steps", request.options.steps);
  read("subset", request.options.subset);
  read("halve", request.halve);
  read("at_once", request.atOnce);
  read("metric", request.metric);
  read("ensemble", request.ensemble);
  read("checkpoint", request.folders.runs);
  read("save", request.folders.weights);
  read("logits", request.folders.logits);
  read("fresh", request.fresh);
  return request;
}

/// `gpu` is an index, -1 for all GPUs, or nothing for the CPU.
std::unique_ptr<WorkerPool> poolOf(const Sweep &sweep, const Dataset &data,
                                   std::optional<int> gpu) {
  if (!gpu)
    return localPool("cpu", openCpuDevices(sweep.runCount()), data);
  if (*gpu < 0)
    return localPool("cuda", withLikeGpus(openCudaDevice()), data);
  std::vector<std::unique_ptr<Device>> one;
  one.push_back(openNthCudaDevice(*gpu));
  return localPool("cuda", std::move(one), data);
}

/// No run has more epochs, nor more steps.
std::pair<int64_t, int64_t> longestRun(const Sweep &sweep, const Dataset &data) {
  int64_t given = sweep.request.options.steps.value_or(0), epochs = given, steps = given;
  for (const Variant &variant : sweep.variants.all)
    if (variant.graph && given == 0) {
      const Recipe &recipe = variant.graph->recipe;
      epochs = std::max(epochs, recipe.epochs);
      steps =
          std::max(steps, recipe.epochs * RunSchedule{recipe, data.train.count}.stepsPerEpoch());
    }
  return {epochs, steps};
}

/// The answer in each of its forms.
Words runSweep(const Sweep &sweep, const Dataset &data, WorkerPool &pool,
               const nb::callable &progress) {
  nb::gil_scoped_release released;
  Results results = sweep.run(data, pool, [&](const std::string &, double fraction) {
    nb::gil_scoped_acquire acquired;
    if (PyErr_CheckSignals() != 0)
      throw nb::python_error();
    progress(fraction);
  });
  Answer answer(sweep, results);
  return {{"json", answer.json()},
          {"csv", answer.csv()},
          {"html", answer.html()},
          {"text", answer.text()}};
}

/// A process of a cluster, which keeps the data and the code from wave to wave.
class RemoteWorker {
public:
  RemoteWorker(const HostArray<uint8_t> &packed, bool onGpu)
      : data(unpackDataset({reinterpret_cast<const char *>(packed.data()), packed.size()})),
        worker(onGpu ? openCudaDevice() : openCpuDevice(1), data) {}

  nb::bytes train(const nb::bytes &packed) {
    Wave wave = unpackWave({packed.c_str(), packed.size()});
    std::string message;
    {
      nb::gil_scoped_release released;
      Delivery whole;
      auto gather = [&](Delivery part) {
        llvm::append_range(whole.outcomes, part.outcomes);
        llvm::append_range(whole.notes, part.notes);
        whole.busySeconds += part.busySeconds;
        whole.compileSeconds += part.compileSeconds;
      };
      worker.compile(wave);
      worker.train(wave, {gather, [this](double) { return !stopped; }});
      message = pack(whole);
    }
    return nb::bytes(message.data(), message.size());
  }

  /// From another thread: train() returns with checkpoints.
  void stop() { stopped = true; }

private:
  std::atomic<bool> stopped = false;
  Dataset data;
  Worker worker;
};

} // namespace

void bindSweeps(nb::module_ &module) {
  nb::class_<Sweep>(module, "Sweep")
      .def("__init__",
           [](Sweep *sweep, const ModelRequest &model, const nb::kwargs &given) {
             Request request = sweepRequest(model, given);
             nb::gil_scoped_release released;
             new (sweep) Sweep(std::move(request));
           })
      .def_prop_ro("model",
                   [](const Sweep &sweep) {
                     return LoadedModel{.graph = sweep.variants.firstGraph(),
                                        .warnings = sweep.variants.warnings};
                   })
      .def("longest", longestRun)
      .def("set_rates",
           [](Sweep &sweep, std::vector<double> factors, bool byStep) {
             sweep.request.options.rateFactors = std::move(factors);
             sweep.request.options.ratesByStep = byStep;
           })
      .def("run", runSweep);
  nb::class_<WorkerPool> opaquePool(module, "WorkerPool");
  module.def("local_pool", poolOf, nb::arg("sweep"), nb::arg("data"), nb::arg("gpu").none(),
             nb::keep_alive<0, 2>(), WithoutGil());
  module.def("ray_pool", rayPool, WithoutGil());
  nb::class_<RemoteWorker>(module, "Worker")
      .def(nb::init<const HostArray<uint8_t> &, bool>())
      .def("train", &RemoteWorker::train)
      .def("stop", &RemoteWorker::stop);
}

} // namespace fusec::python
