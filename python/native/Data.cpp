// Data sets, from files and from arrays.
#include "python/native/Model.h"
#include "runtime/data/Fields.h"
#include "runtime/train/Compile.h"
#include "runtime/train/Provenance.h"

namespace fusec::python {
namespace {

nb::tuple arraysOf(Samples samples) {
  auto [channels, height, width] = samples.shape;
  std::vector<int64_t> shape{samples.count, channels, height, width};
  return nb::make_tuple(
      samples.pixels.empty() ? toNumpy(std::move(samples.reals), shape)
                             : toNumpy(std::move(samples.pixels), shape),
      toNumpy(std::vector<int64_t>(samples.labels.begin(), samples.labels.end()), {samples.count}));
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

/// Each array is the bytes of an .npy file, so it is read and checked as a file's is.
void setFields(Dataset &data, bool test, const LoadedModel &model, const std::string &origin,
               const std::map<std::string, nb::bytes> &arrays, bool needsTargets) {
  data::NamedArrays split{origin};
  for (const auto &[name, bytes] : arrays)
    split.arrays[name] = data::openArray(
        data::memorySource({bytes.c_str(), bytes.size()}, formatted("{}['{}']", origin, name), ""));
  DataRequest request = dataRequest(model.graph);
  request.classNames = data.classNames;
  if (test)
    request.trainedOptions = data.options;
  Samples &samples = (test ? data.test : data.train) = assembleFields(split, request, needsTargets);
  if (!samples.classNames.empty())
    data.classNames = samples.classNames;
  if (!test)
    data.options = samples.options;
}

/// Photos of any size. A label is a class, or else the one value of the model's target.
void setFiles(Dataset &data, bool test, const LoadedModel &model,
              const std::vector<std::string> &paths, std::vector<int32_t> labels) {
  DataRequest request = dataRequest(model.graph);
  bool isInRecord = request.recordSize() > 0;
  request.fields.clear();
  request.options.resize = true;
  Samples &samples = (test ? data.test : data.train) = loadImageFiles(paths, {}, request);
  if (isInRecord)
    samples.fields.assign(labels.begin(), labels.end());
  else
    samples.labels = std::move(labels);
  data.files.insert(data.files.end(), paths.begin(), paths.end());
}

/// An empty set that reads samples as those were that some weights were trained on.
Dataset likeTraining(const LoadedModel &model, const Metadata &weights) {
  DataRequest request = withRecordedData(dataRequest(model.graph), weights);
  return {.classNames = request.classNames, .options = request.trainedOptions};
}

/// Returns notes.
std::vector<std::string> readTest(Dataset &data, const LoadedModel &model,
                                  const std::string &path) {
  data.test = loadSamples(path, withRecordedData(dataRequest(model.graph), recordData(data)));
  return data.test.notes;
}

} // namespace

void bindData(nb::module_ &module) {
  nb::class_<Dataset>(module, "Dataset")
      .def(nb::init<>())
      .def_static("like_training", likeTraining)
      .def_static(
          "load",
          [](const LoadedModel &model, const std::string &name, uint64_t seed) {
            return loadDataset(name, dataRequest(model.graph, seed));
          },
          WithoutGil())
      .def("set_files", setFiles, WithoutGil())
      .def("read_test", readTest, WithoutGil())
      .def_ro("files", &Dataset::files)
      .def_ro("notes", &Dataset::notes)
      .def_rw("class_names", &Dataset::classNames)
      .def_prop_ro("has_test", [](const Dataset &data) { return data.test.count > 0; })
      .def("get", [](const Dataset &data,
                     bool test) { return arraysOf((test ? data.test : data.train).inMemory()); })
      .def("set_fields", setFields)
      .def("set", [](Dataset &data, bool test, const HostArray<nb::ndim<4>> &images,
                     const HostArray<int32_t> &labels, const HostArray<float> &record) {
        Samples &samples = (test ? data.test : data.train) =
            toSamples(images, copyOf<int32_t>(labels));
        samples.fields = copyOf<float>(record);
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

} // namespace fusec::python
