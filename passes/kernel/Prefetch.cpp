#include "passes/kernel/Passes.h"
#include "passes/lower/Builder.h"

namespace fusec::planning {

void prefetchBatch(const StageProgram &program, Kernel &kernel) {
  for (const Stage &stage : program.stages) {
    int64_t size = 0;
    visit(stage.body, [&](const Expr &e) {
      size = e->prim == Prim::Call && e->name == "pixel" ? e->args[1]->integer : size;
    });
    if (size == 0 || findAxis(stage.shape, "n") < 0)
      continue;
    int64_t lines = stage.shape[0].size * (ceilDiv(size, 128) + 2);
    int64_t first = kernel.blocks;
    kernel.blocks += roundUp(ceilDiv(lines, kernel.threads), kernel.cluster);
    std::vector<Statement> work = std::move(kernel.body);
    Expr block = variable("block");
    kernel.body = {
        {Statement::Kind::If, {}, {less(block, integer(first))}, 0, 0, {}, std::move(work)}};
    Builder out(kernel.body, {});
    out.comment("Bring the next batch into the cache.");
    out.when(lessEqual(integer(first), block), [&] {
      out.intrinsic("prefetch_batch",
                    {integer(size), (block - first) * kernel.threads + variable("thread")});
      if (kernel.overlapsPrevious)
        out.intrinsic("await_previous_kernel");
    });
    return;
  }
}

} // namespace fusec::planning
