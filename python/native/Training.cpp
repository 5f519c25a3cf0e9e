// Whole models: parsing, data, training and classifying. Arrays are copied in and out.
#include "python/native/Model.h"
#include "runtime/data/Fields.h"
#include "runtime/train/Prediction.h"
#include "runtime/train/Provenance.h"
#include "runtime/train/Trainer.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>

namespace fusec::python {
namespace {

template <typename T> nb::object toNumpy(std::vector<T> values, const std::vector<int64_t> &shape) {
  auto *kept = new std::vector<T>(std::move(values));
  nb::capsule owner(kept, [](void *held) noexcept { delete static_cast<std::vector<T> *>(held); });
  std::vector<size_t> sizes(shape.begin(), shape.end());
  return nb::cast(nb::ndarray<nb::numpy, T>(kept->data(), sizes.size(), sizes.data(), owner));
}

nb::dict toNumpy(SavedTensors saved) {
  nb::dict arrays;
  for (auto &[name, tensor] : saved.tensors)
    if (tensor.isFloatingPoint())
      arrays[name.c_str()] = toNumpy(std::move(tensor.values), tensor.shape);
  return arrays;
}

nb::tuple toNumpy(Samples samples) {
  auto [channels, height, width] = samples.shape;
  std::vector<int64_t> shape{samples.count, channels, height, width};
  return nb::make_tuple(
      samples.pixels.empty() ? toNumpy(std::move(samples.reals), shape)
                             : toNumpy(std::move(samples.pixels), shape),
      toNumpy(std::vector<int64_t>(samples.labels.begin(), samples.labels.end()), {samples.count}));
}

template <typename T, typename Array> std::vector<T> copyOf(const Array &array) {
  const auto *first = static_cast<const T *>(array.data());
  return {first, first + array.size()};
}

Samples toSamples(const HostArray<nb::ndim<4>> &images, std::vector<int32_t> labels = {}) {
  const int64_t *sizes = images.shape_ptr();
  Samples samples{.shape = {sizes[1], sizes[2], sizes[3]}, .count = sizes[0]};
  if (images.dtype() == nb::dtype<uint8_t>())
    samples.pixels = copyOf<uint8_t>(images);
  else if (images.dtype() == nb::dtype<float>())
    samples.reals = copyOf<float>(images);
  else
    fail("images must be uint8 or float32");
  samples.labels = std::move(labels);
  return samples;
}

/// Where and how a model's steps are compiled.
struct Backend {
  /// `gpu` is an index, or nothing for the CPU. The levels are in the order of the enumerators.
  Backend(std::optional<int> gpu, int fuseLevel, int precisionLevel)
      : device(gpu ? openNthCudaDevice(*gpu) : openCpuDevice()),
        fuse(static_cast<FuseLevel>(fuseLevel)), precision(static_cast<Precision>(precisionLevel)) {
  }

  std::unique_ptr<Device> device;
  FuseLevel fuse;
  Precision precision;
};

EpochResult trainEpoch(Trainer &trainer, const nb::object &report) {
  nb::gil_scoped_release released;
  return trainer.trainEpoch([&](const EpochResult &soFar) {
    nb::gil_scoped_acquire acquired;
    if (PyErr_CheckSignals() != 0)
      throw nb::python_error();
    if (!report.is_none())
      report(soFar.epoch, soFar.loss);
    return true;
  });
}

/// The outputs for the test samples by name, and the names of the weights that the model has no
/// use for.
nb::tuple predict(Backend &backend, const LoadedModel &model, const Weights &weights,
                  const std::string &weightsName, const Dataset &data) {
  SavedTensors saved = toSaved(weights);
  preferAverages(saved);
  DataRequest request = dataRequest(model.graph);
  if (data.test.shape != request.shape || data.test.count < 1 ||
      std::ssize(data.test.fields) != data.test.count * request.recordSize())
    fail("the samples do not fit the model");
  Predictions predictions;
  {
    nb::gil_scoped_release released;
    PlanOptions options{backend.device->target, backend.fuse};
    options.target.precision = backend.precision;
    predictions =
        predictOutputs(*backend.device, model.graph, options, saved, weightsName, data.test);
  }
  nb::dict outputs;
  for (auto &[name, tensor] : predictions.outputs)
    outputs[name.c_str()] = toNumpy(std::move(tensor.values), tensor.shape);
  return nb::make_tuple(outputs, predictions.unused);
}

/// Each array is the bytes of an .npy file, so it is read and checked as a file's is.
void setFields(Dataset &data, bool test, const LoadedModel &model, const std::string &origin,
               const std::map<std::string, nb::bytes> &arrays, bool needsTargets) {
  data::NamedArrays split{origin};
  for (const auto &[name, bytes] : arrays)
    split.arrays[name] = data::openArray(
        data::memorySource({bytes.c_str(), bytes.size()}, formatted("{}['{}']", origin, name), ""));
  DataRequest request = dataRequest(model.graph);
  request.classNames = data.classNames;
  Samples &samples = (test ? data.test : data.train) = assembleFields(split, request, needsTargets);
  if (!samples.classNames.empty())
    data.classNames = samples.classNames;
}

std::map<std::string, double> figuresByName(Evaluation evaluation) {
  evaluation.metrics["loss"] = evaluation.loss;
  return evaluation.metrics;
}

void bindModels(nb::module_ &module) {
  nb::class_<ModelRequest>(module, "ModelRequest")
      .def(nb::new_(&modelRequest), nb::arg("path"), nb::arg("text").none(), nb::arg("constants"),
           nb::arg("batch").none(), nb::arg("mode").none(), nb::arg("rules"))
      .def("load", loadModel, WithoutGil());
  nb::class_<LoadedModel>(module, "Model")
      .def_ro("warnings", &LoadedModel::warnings)
      .def_prop_ro("data", [](const LoadedModel &model) { return dataSetName(model.graph); })
      .def_prop_ro("classes",
                   [](const LoadedModel &model) { return dataRequest(model.graph).classes; })
      .def_prop_ro("fields",
                   [](const LoadedModel &model) {
                     std::vector<Field> fields = dataRequest(model.graph).fields;
                     std::ranges::stable_sort(fields, {}, &Field::isTarget);
                     std::vector<std::string> names(fields.size());
                     std::ranges::transform(fields, names.begin(), &Field::name);
                     return names;
                   })
      .def_prop_ro("precision",
                   [](const LoadedModel &model) {
                     return static_cast<int>(model.graph.recipe.precision.value_or(Precision::F32));
                   })
      .def_prop_ro("evaluates_each_epoch",
                   [](const LoadedModel &model) { return model.graph.recipe.evaluatesEachEpoch; })
      .def(
          "load_dataset",
          [](const LoadedModel &model, const std::string &name, uint64_t seed) {
            return loadDataset(name, dataRequest(model.graph, seed));
          },
          WithoutGil())
      .def_prop_ro("shape",
                   [](const LoadedModel &model) {
                     auto [channels, height, width] = dataRequest(model.graph).shape;
                     return nb::make_tuple(channels, height, width);
                   })
      .def(
          "set_recipe",
          [](LoadedModel &model, const Words &settings, std::optional<double> lr) {
            amendSettings(model.graph, settings);
            model.graph.recipe.lr = lr.value_or(model.graph.recipe.lr);
          },
          nb::arg("settings"), nb::arg("lr").none());
  nb::class_<Backend>(module, "Backend")
      .def(nb::init<std::optional<int>, int, int>(), nb::arg("gpu").none(), nb::arg("fuse"),
           nb::arg("precision"))
      .def_prop_ro("name", [](const Backend &backend) { return backend.device->name; })
      .def_prop_ro("has_precision", [](const Backend &backend) {
        return supports(backend.device->target, backend.precision);
      });
  module.def("predict", predict);
  module.def("write_file",
             [](const std::string &path, const std::string &text) { writeFile(path, text); });
  module.def("read_weights",
             [](const std::string &path) { return toNumpy(readSafetensors(path)); });
  module.def("compare_networks", [](const LoadedModel &model, const std::string &path) {
    return compareNetworks(describeNetwork(model.graph), readSafetensors(path), path);
  });
  module.def("write_weights", [](const std::string &path, const Weights &weights,
                                 const std::vector<std::string> &classNames,
                                 const std::map<std::string, std::string> &provenance) {
    SavedTensors saved = toSaved(weights);
    saved.metadata = provenance;
    saveClassNames(saved, classNames);
    writeSafetensors(path, saved);
  });
}

void bindData(nb::module_ &module) {
  nb::class_<Dataset>(module, "Dataset")
      .def(nb::init<>())
      .def_ro("notes", &Dataset::notes)
      .def_ro("class_names", &Dataset::classNames)
      .def_prop_ro("has_test", [](const Dataset &data) { return data.test.count > 0; })
      .def("get",
           [](const Dataset &data, bool test) { return toNumpy(test ? data.test : data.train); })
      .def("set_fields", setFields)
      .def("set", [](Dataset &data, bool test, const HostArray<nb::ndim<4>> &images,
                     const HostArray<int32_t> &labels) {
        (test ? data.test : data.train) = toSamples(images, copyOf<int32_t>(labels));
      });
  // The layouts are in the order of the enumerators.
  nb::class_<DataOptions>(module, "DataOptions")
      .def(nb::init<>())
      .def("__init__", [](DataOptions *options, double scale, int layout,
                          const std::string &labelColumn, const std::string &trainSplit,
                          const std::string &testSplit, bool resize) {
        new (options) DataOptions{
            scale, static_cast<PixelLayout>(layout), labelColumn, trainSplit, testSplit, resize};
      });
  module.def(
      "load_dataset",
      [](const std::string &name, int64_t channels, int64_t height, int64_t width, int64_t classes,
         uint64_t seed, const DataOptions &options) {
        return loadDataset(name, {{channels, height, width}, classes, seed, {}, options});
      },
      WithoutGil());
}

} // namespace

SavedTensors toSaved(const Weights &weights) {
  SavedTensors saved;
  for (const auto &[name, array] : weights)
    saved.tensors[name] = {{array.shape_ptr(), array.shape_ptr() + array.ndim()},
                           copyOf<float>(array)};
  return saved;
}

ModelRequest modelRequest(const std::string &path, const std::optional<std::string> &text,
                          Words constants, std::optional<int64_t> batch, std::optional<int> mode,
                          const std::vector<std::string> &rulePaths) {
  ModelRequest request{
      text ? makeSource(path, *text) : readSource(path), {std::move(constants), batch}, mode};
  llvm::transform(rulePaths, std::back_inserter(request.rules), readSource);
  return request;
}

void bindTraining(nb::module_ &module) {
  bindModels(module);
  bindData(module);
  nb::class_<EpochResult>(module, "EpochResult")
      .def_ro("epoch", &EpochResult::epoch)
      .def_ro("steps", &EpochResult::steps)
      .def_ro("loss", &EpochResult::loss)
      .def_prop_ro("validation",
                   [](const EpochResult &epoch) {
                     return epoch.validation ? figuresByName(*epoch.validation)
                                             : std::map<std::string, double>();
                   })
      .def_ro("seconds", &EpochResult::seconds);
  nb::class_<Trainer>(module, "Trainer")
      .def(
          "__init__",
          [](Trainer *trainer, Backend &backend, const LoadedModel &model, const Dataset &data,
             uint64_t seed, bool shuffle, std::optional<int64_t> steps) {
            new (trainer) Trainer(*backend.device, model.graph, data,
                                  {.fuse = backend.fuse,
                                   .precision = backend.precision,
                                   .seed = seed,
                                   .shuffle = shuffle,
                                   .steps = steps,
                                   .evaluates = data.test.count > 0,
                                   .modelOptions = model.options});
          },
          nb::arg("backend"), nb::arg("model"), nb::arg("data"), nb::arg("seed"),
          nb::arg("shuffle"), nb::arg("steps").none(), nb::keep_alive<1, 2>(),
          nb::keep_alive<1, 4>(), WithoutGil())
      .def_prop_ro("finished", &Trainer::finished)
      .def_prop_ro("steps_done", &Trainer::stepsDone)
      .def_prop_ro("steps_in_run", &Trainer::stepsInRun)
      .def_prop_ro("compile_s", &Trainer::compileSeconds)
      .def_prop_ro("launches",
                   [](const Trainer &trainer) { return trainer.step().module().kernels.size(); })
      .def_prop_ro("refused_rules",
                   [](const Trainer &trainer) { return trainer.planned().plan.refusedRules; })
      .def("train_epoch", trainEpoch, nb::arg("report").none() = nb::none())
      .def("restore_best", &Trainer::restoreBest)
      .def("load_part",
           [](Trainer &trainer, const Weights &weights, const std::string &name) {
             return trainer.loadPart(toSaved(weights), name);
           })
      .def(
          "evaluate", [](Trainer &trainer) { return figuresByName(trainer.evaluate()); },
          WithoutGil())
      .def("weights", [](const Trainer &trainer) { return toNumpy(trainer.weights()); })
      .def("provenance",
           [](const Trainer &trainer) {
             std::map<std::string, std::string> metadata = trainer.weights().metadata;
             std::erase_if(metadata,
                           [](const auto &entry) { return entry.first.starts_with("class."); });
             return metadata;
           })
      .def("load", [](Trainer &trainer, const Weights &weights, const std::string &name) {
        return trainer.load(toSaved(weights), name);
      });
}

} // namespace fusec::python
