// Single operators on another framework's tensors, which arrive through DLPack.
#include "ir/language/Model.h"
#include "ir/stage/Interpreter.h"
#include "python/native/Bindings.h"
#include "runtime/train/OperatorKernels.h"

#include <nanobind/stl/set.h>

#include <mutex>

namespace fusec::python {
namespace {

using Sizes = std::vector<int64_t>;

/// An operator at one shape of x.
struct OperatorGraph {
  OperatorGraph(const std::string &expression, const Sizes &sizes, const std::string &path,
                const std::string &definitions, std::map<std::string, std::string> constants) {
    if (sizes.size() < 2 || sizes.size() > 4)
      fail("an operator's input is [n, c], [n, c, w] or [n, c, h, w], but this one has {} axes",
           sizes.size());
    Shape shape;
    for (int64_t size : sizes)
      shape.push_back({{(sizes.size() == 4 ? "nchw" : "ncw")[shape.size()]}, size});
    graph = parseOperatorModel(expression, shape, makeSource(path, definitions),
                               {std::move(constants)});
    for (const Axis &axis : graph[graph.outputs.at(0).value].shape)
      result.push_back(axis.size);
    for (const Node &node : expandDefinitions(graph).nodes)
      if (isPersistent(node.role))
        (node.role == Role::Parameter ? parameters : statistics)
            .emplace_back(node.name, node.storage);
  }

  Graph graph;
  Sizes result;
  std::vector<std::pair<std::string, Storage>> parameters, statistics;
};

/// Any thread may run an operator, but a device serves one at a time.
struct SharedDevice {
  /// `gpu` is an index, or nothing for the CPU.
  SharedDevice(std::optional<int> gpu, int threads)
      : gpu(gpu), device(gpu ? openNthCudaDevice(*gpu) : openCpuDevice(threads)) {}

  std::optional<int> gpu;
  std::unique_ptr<Device> device;
  std::mutex mutex;
};

struct LoadedOperator : OperatorKernels {
  LoadedOperator(SharedDevice &shared, const OperatorGraph &parsed, bool training)
      : OperatorKernels(*shared.device, parsed.graph, training), shared(shared) {}

  void runOn(const Half &half, const nb::dict &tensors, uintptr_t stream) const {
    std::vector<nb::ndarray<float, nb::c_contig>> held;
    std::map<std::string, std::span<float>> buffers;
    for (auto [key, tensor] : tensors) {
      auto name = nb::cast<std::string>(key);
      auto &array = held.emplace_back();
      if (!nb::try_cast(tensor, array, /*convert=*/false))
        fail("'{}' must be a contiguous float32 tensor", name);
      bool onGpu = array.device_type() == nb::device::cuda::value;
      if ((onGpu ? std::optional(array.device_id()) : std::nullopt) != shared.gpu)
        fail("'{}' is not on {}", name, shared.device->name);
      buffers[name] = {array.data(), array.size()};
    }
    nb::gil_scoped_release released;
    std::scoped_lock lock(shared.mutex);
    run(half, buffers, reinterpret_cast<void *>(stream));
  }

  SharedDevice &shared;
};

} // namespace

void bindOperators(nb::module_ &module) {
  module.attr("alignment") = OperatorKernels::alignment;
  nb::class_<Storage>(module, "Storage")
      .def_ro("shape", &Storage::savedShape)
      .def_ro("fill", &Storage::fill)
      .def_ro("bound", &Storage::bound)
      .def("values", &interpretInitializer)
      .def_ro("initializer", &Storage::initializer);
  nb::class_<OperatorGraph>(module, "OperatorGraph")
      .def(nb::init<std::string, Sizes, std::string, std::string,
                    std::map<std::string, std::string>>())
      .def_ro("result", &OperatorGraph::result)
      .def_ro("parameters", &OperatorGraph::parameters)
      .def_ro("statistics", &OperatorGraph::statistics);
  nb::class_<SharedDevice>(module, "Device")
      .def(nb::init<std::optional<int>, int>(), nb::arg("gpu").none(), nb::arg("threads"));
  nb::class_<OperatorKernels::Half>(module, "Half")
      .def_ro("buffers", &OperatorKernels::Half::buffers)
      .def_ro("scratch", &OperatorKernels::Half::scratchElements);
  nb::class_<LoadedOperator>(module, "Kernels")
      .def(nb::init<SharedDevice &, const OperatorGraph &, bool>(), nb::keep_alive<1, 2>(),
           WithoutGil())
      .def_ro("forward", &LoadedOperator::forward)
      .def_ro("backward", &LoadedOperator::backward)
      .def_ro("saved", &LoadedOperator::savedElements)
      .def("run", &LoadedOperator::runOn);
}

} // namespace fusec::python
