#include "runtime/train/Subscripts.h"

#include "ir/stage/SubscriptChecks.h"

#include <algorithm>

namespace fusec {

void checkSubscripts(const LoadedStep &step, const DataPass &pass, int first, int count) {
  int64_t start = int64_t{first} * pass.batch;
  for (const Buffer &buffer : step.module().buffers) {
    std::optional<std::string> problem = subscriptProblem(buffer.name);
    if (!problem)
      continue;
    std::vector<float> counts(
        std::min(int64_t{count} * pass.batch, std::ssize(pass.order) - start));
    step.read(buffer.name, start, counts);
    if (auto bad = std::ranges::find_if(counts, [](float n) { return n > 0; });
        bad != counts.end()) {
      int64_t at = start + (bad - counts.begin()), rest = std::ssize(pass.order) % pass.batch;
      fail("in sample {} (counted from 0{}), {}", pass.order[at],
           at < std::ssize(pass.order) - rest ? "" : formatted(", in a last batch of {}", rest),
           *problem);
    }
  }
}

} // namespace fusec
