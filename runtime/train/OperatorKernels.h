// One operator's forward and backward kernels, run apart, on memory and a stream that the caller
// owns. This is how an operator becomes a layer of another framework.
#pragma once

#include "ir/graph/Graph.h"
#include "runtime/device/Device.h"

#include <set>

namespace fusec {

/// The buffers, by name, are "x", "y", the parameters and the statistics, and
///   "<name>.grad"  the gradient of x, y or a parameter;
///   "<name>.next"  a statistic's new value: no input is ever overwritten;
///   "saved"        what forward leaves for backward, which only reads it;
///   "scratch"      of no meaning before or after a call.
class OperatorKernels {
public:
  static constexpr size_t alignment = 16; ///< Of every buffer, in bytes.

  struct Half {
    size_t first = 0, end = 0;     ///< Its kernels.
    std::set<std::string> buffers; ///< That they use.
    int64_t scratchElements = 0;
  };

  /// `graph` is from parseOperatorModel(). In evaluation there is a backward pass too.
  OperatorKernels(Device &device, Graph graph, bool training);

  /// Queues a half on `stream`: see Executable::launchOn(). It allocates nothing on the device and
  /// never waits, so a CUDA graph can capture it.
  void run(const Half &half, const std::map<std::string, std::span<float>> &buffers,
           void *stream) const;

  Half forward, backward;
  int64_t savedElements = 0;

private:
  struct Argument {
    std::string buffer;
    int64_t offset, elements;
  };

  void placeArguments(const Module &module, const std::map<std::string, std::string> &renamed);

  std::vector<std::vector<Argument>> arguments; ///< [kernel][argument]
  std::unique_ptr<Executable> executable;
};

} // namespace fusec
