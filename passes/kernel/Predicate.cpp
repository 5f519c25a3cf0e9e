// A GPU waits for a load at the end of its branch. Predicated loads are all in flight together.
#include "passes/kernel/Passes.h"

#include <set>

namespace fusec::planning {

void predicateLoads(Module &module) {
  if (!module.target.cuda)
    return;
  for (Kernel &kernel : module.kernels) {
    std::set<std::string> inMemory(kernel.arguments.begin(), kernel.arguments.end());
    visitStatements(kernel.body, [&](Statement &s) {
      if (s.kind == Statement::Kind::Shared)
        inMemory.insert(s.name);
      else if (s.kind == Statement::Kind::Registers)
        inMemory.erase(s.name);
      else if (s.kind == Statement::Kind::Let && isGuardedLoad(s.args[0]))
        s.predicated = inMemory.contains(s.args[0]->args[1]->name);
    });
  }
}

} // namespace fusec::planning
