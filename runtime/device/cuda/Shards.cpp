// NVRTC compiles a source on one core, so a large one is cut into several.
#include "codegen/Persistent.h"
#include "codegen/Printers.h"
#include "runtime/device/Parallel.h"
#include "runtime/device/cuda/Cuda.h"

#include <llvm/ADT/Hashing.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <unordered_map>

namespace fusec {
namespace {

/// About a second of compiling, which is long beside the cost of starting NVRTC again.
constexpr size_t shardBytes = 32'000;

/// The persistent kernel's text is short, but all the others' code is inlined into it.
size_t weightOf(llvm::StringRef kernel) {
  return kernel.contains(persistentKernelName) ? shardBytes : kernel.size();
}

/// Drafts compile side by side, and NVRTC starts only one source at a time. So their shards are
/// larger, and only a kernel that recurs has one to itself.
std::vector<size_t> draftWeights(const std::vector<PrintedKernel> &kernels) {
  constexpr size_t enlargement = 4;
  static std::mutex mutex;
  static std::unordered_map<size_t, size_t> firstModules; // By kernel; both are hashes.
  size_t module = 0;
  for (const PrintedKernel &kernel : kernels)
    module = llvm::hash_combine(module, kernel.entry);
  std::scoped_lock lock(mutex);
  std::vector<size_t> weights;
  for (const PrintedKernel &kernel : kernels) {
    size_t first = firstModules.try_emplace(llvm::hash_value(kernel.entry), module).first->second;
    bool recurs = first != module && !kernel.entry.empty();
    weights.push_back(recurs ? shardBytes : weightOf(kernel.entry) / enlargement);
  }
  return weights;
}

/// It says more about the time to compile than the length of the text does.
int64_t unrolledSize(const std::vector<Statement> &body) {
  int64_t size = 0;
  for (const Statement &statement : body) {
    for (const Expr &argument : statement.args)
      visit(argument, [&](const Expr &) { ++size; });
    bool unrolls = statement.kind == Statement::Kind::For &&
                   statement.loop == Statement::Loop::Unrolled &&
                   statement.args[1]->prim == Prim::Int;
    size += unrolledSize(statement.body) * (unrolls ? statement.args[1]->integer : 1);
  }
  return size;
}

/// The kernels of each shard, ascending. The first shards get the longest.
std::vector<std::vector<size_t>> assignShards(const std::vector<size_t> &weights) {
  std::vector<size_t> order(weights.size()), loads;
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t kernel) { return weights[kernel]; });
  std::erase_if(order, [&](size_t kernel) { return weights[kernel] == 0; });
  std::vector<std::vector<size_t>> shards;
  for (size_t kernel : order) {
    size_t shard = 0;
    while (shard < loads.size() && loads[shard] + weights[kernel] > shardBytes)
      ++shard;
    loads.resize(std::max(loads.size(), shard + 1));
    shards.resize(loads.size());
    loads[shard] += weights[kernel];
    shards[shard].insert(std::ranges::upper_bound(shards[shard], kernel), kernel);
  }
  return shards;
}

/// In an edited file: from the line with FUSEC_KERNEL to the next line that is a lone closing
/// brace.
struct KernelText {
  size_t begin, end;
};

std::vector<KernelText> findKernels(const std::string &source) {
  std::vector<KernelText> kernels;
  for (size_t at = 0; (at = source.find("\nFUSEC_KERNEL(", at)) != std::string::npos;) {
    size_t brace = source.find("\n}\n", at);
    if (brace == std::string::npos)
      break;
    kernels.push_back({at, brace + 2});
    at = brace + 2;
  }
  return kernels;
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

std::vector<std::string> shardModule(const Module &module, bool draft) {
  std::vector<PrintedKernel> kernels(printedKernels(module));
  inParallel(kernels.size(), [&](size_t k) { kernels[k] = printKernel(module, k); });
  std::string phases;
  std::vector<size_t> weights;
  for (const PrintedKernel &kernel : kernels) {
    phases += kernel.phase;
    weights.push_back(weightOf(kernel.entry));
  }
  std::vector<std::vector<size_t>> assigned = assignShards(draft ? draftWeights(kernels) : weights);
  std::multimap<int64_t, std::vector<size_t>, std::greater<>> slowestFirst;
  for (const std::vector<size_t> &members : assigned) {
    int64_t size = 0;
    for (size_t kernel : members)
      size +=
          kernel < module.kernels.size() ? unrolledSize(module.kernels[kernel].body) : INT32_MAX;
    slowestFirst.emplace(size, members);
  }
  llvm::copy(llvm::make_second_range(slowestFirst), assigned.begin());
  std::vector<std::string> shards(assigned.size());
  inParallel(shards.size(), [&](size_t shard) {
    std::string code = phases;
    for (size_t kernel : assigned[shard])
      code += kernels[kernel].entry;
    shards[shard] = withHelpers(code, module);
  });
  return shards;
}

std::vector<std::string> shardSource(const std::string &source) {
  std::vector<KernelText> kernels = findKernels(source);
  auto textOf = [&](const KernelText &k) { return llvm::StringRef(source).slice(k.begin, k.end); };
  std::vector<size_t> weights(kernels.size());
  std::ranges::transform(kernels, weights.begin(), weightOf, textOf);
  std::vector<std::vector<size_t>> assigned = assignShards(weights);
  if (assigned.size() < 2 || !areIndependent(source, kernels))
    return {source};
  std::vector<std::string> shards;
  for (const std::vector<size_t> &members : assigned) {
    std::string &shard = shards.emplace_back();
    size_t copied = 0;
    for (size_t i = 0; i < kernels.size(); ++i) {
      if (std::ranges::binary_search(members, i))
        continue;
      shard.append(source, copied, kernels[i].begin - copied);
      shard.append(textOf(kernels[i]).count('\n'), '\n');
      copied = kernels[i].end;
    }
    shard.append(source, copied);
  }
  return shards;
}

} // namespace fusec
