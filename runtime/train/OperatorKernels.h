// The forward and backward kernels of an operator or a whole network, run apart, on memory and a
// stream that the caller owns. This is how they become a layer of another framework.
#pragma once

#include "ir/graph/Graph.h"
#include "runtime/device/Device.h"
#include "runtime/train/OperatorMemory.h"

#include <set>

namespace fusec {

/// The buffers, by name, are the arguments and results (an operator's are "x" and "y"), the
/// parameters and the statistics, and
///   "<name>.grad"  the gradient of an argument, a result or a parameter;
///   "<name>.next"  a statistic's new value: no input is ever overwritten;
///   "feed"         a Feed, if the graph draws random numbers or its batch is padded;
///   "saved.early"  of a network with an `ending`: more of the next;
///   "saved"        what forward leaves for backward;
///   "scratch"      of no meaning before or after a call;
///   "cache"        a half's own, which starts as zeros and saves it work if it gets it again.
class OperatorKernels {
public:
  static constexpr size_t alignment = 16; ///< Of every buffer, in bytes.

  struct Half {
    size_t first = 0, end = 0;     ///< Its launches.
    std::set<std::string> buffers; ///< That they use.
    int64_t scratchElements = 0, cacheElements = 0;
  };

  /// A layer's backward pass only reads "saved". A network's takes the room of what it no longer
  /// needs there, and only a network may have a "feed".
  enum class Use { Layer, Network };

  /// `graph` is from parseOperatorModel() or parseFunction(). In evaluation there is a backward
  /// pass too. A device that lacks the precision computes in f32.
  OperatorKernels(Device &device, Graph graph, bool training, Precision precision = Precision::F32,
                  Use use = Use::Layer);

  /// Queues a half on `stream`: see Executable::launchOn(). It allocates nothing on the device and
  /// never waits, so a CUDA graph can capture it.
  void run(const Half &half, const std::map<std::string, std::span<float>> &buffers,
           void *stream) const;
  /// The same with an address for each of Half::buffers. The caller answers for their `sizes`.
  void runAt(const Half &half, std::span<float *const> buffers, void *stream) const;

  Half forward, backward;
  /// The rest of a network's backward pass, if any. It needs no "saved.early", so the caller can
  /// free that before it allocates the gradients that are left.
  Half ending;
  int64_t savedElements = 0;
  std::map<std::string, int64_t> sizes; ///< Of the buffers but the last three, in elements.

private:
  struct PlacedLaunch {
    size_t kernel;
    /// Each is a position in Half::buffers, and an offset.
    std::vector<std::pair<size_t, int64_t>> arguments;
  };

  void placeArguments(const Module &module, std::span<const Launch> named,
                      OperatorMemory::Places places,
                      const std::map<std::string, std::string> &renamed);

  bool readsFeed = false;
  std::vector<PlacedLaunch> launches;
  std::unique_ptr<Executable> executable;
};

} // namespace fusec
