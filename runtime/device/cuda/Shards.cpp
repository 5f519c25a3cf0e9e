// NVRTC compiles a source on one core, so a large one is cut into several.
#include "codegen/Persistent.h"
#include "runtime/device/cuda/Cuda.h"

#include <llvm/ADT/StringRef.h>

#include <algorithm>

namespace fusec {
namespace {

/// About a second of compiling, which is long beside the cost of starting NVRTC again.
constexpr size_t shardBytes = 32'000;

/// From the line with FUSEC_KERNEL to the next line that is a lone closing brace.
struct KernelText {
  size_t begin, end, weight, shard = 0;
};

std::vector<KernelText> findKernels(const std::string &source) {
  std::vector<KernelText> kernels;
  for (size_t at = 0; (at = source.find("\nFUSEC_KERNEL(", at)) != std::string::npos;) {
    size_t brace = source.find("\n}\n", at);
    if (brace == std::string::npos)
      break;
    // The persistent kernel's text is short, but all the others' code is inlined into it.
    llvm::StringRef text = llvm::StringRef(source).slice(at, brace);
    kernels.push_back(
        {at, brace + 2, text.contains(persistentKernelName) ? shardBytes : text.size()});
    at = brace + 2;
  }
  return kernels;
}

/// Returns the number of shards. The first ones get the largest kernels, and so start first.
size_t assignShards(std::vector<KernelText> &kernels) {
  std::ranges::stable_sort(kernels, std::greater(), &KernelText::weight);
  std::vector<size_t> loads;
  for (KernelText &kernel : kernels) {
    auto room = std::ranges::find_if(
        loads, [&](size_t load) { return load + kernel.weight <= shardBytes; });
    kernel.shard = room - loads.begin();
    if (room == loads.end())
      loads.push_back(0);
    loads[kernel.shard] += kernel.weight;
  }
  std::ranges::sort(kernels, {}, &KernelText::begin);
  return loads.size();
}

/// An edit may add a variable that kernels share, or a directive that reaches beyond its kernel.
bool areIndependent(llvm::StringRef source, const std::vector<KernelText> &kernels) {
  size_t inDefinitionOfInline = 1;
  return source.count("__device__") <= inDefinitionOfInline && !source.contains("__constant__") &&
         !source.contains("__managed__") && std::ranges::none_of(kernels, [&](const auto &kernel) {
           llvm::StringRef text = source.slice(kernel.begin, kernel.end);
           return text.count('#') != text.count("#pragma unroll") ||
                  text.count('{') != text.count('}');
         });
}

} // namespace

std::vector<std::string> shardSource(const std::string &source) {
  std::vector<KernelText> kernels = findKernels(source);
  std::vector<std::string> shards(assignShards(kernels));
  if (shards.size() < 2 || !areIndependent(source, kernels))
    return {source};
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    size_t copied = 0;
    for (const KernelText &kernel : kernels) {
      if (kernel.shard == shard)
        continue;
      shards[shard].append(source, copied, kernel.begin - copied);
      shards[shard].append(llvm::StringRef(source).slice(kernel.begin, kernel.end).count('\n'),
                           '\n');
      copied = kernel.end;
    }
    shards[shard].append(source, copied);
  }
  return shards;
}

} // namespace fusec
