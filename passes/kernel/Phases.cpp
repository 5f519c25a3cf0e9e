// What the end of a kernel does by itself, and the end of a phase does not.
#include "passes/kernel/Passes.h"

namespace fusec::planning {
namespace {

bool callsOn(const std::vector<Statement> &scope, std::string_view intrinsic,
             const std::string &array) {
  bool found = false;
  visitStatements(scope, [&](const Statement &s) {
    found |=
        s.kind == Statement::Kind::Intrinsic && s.name == intrinsic && s.args.back()->name == array;
  });
  return found;
}

/// At the end of the scope that declares them, which all of a block's threads enter.
void closeMailboxes(std::vector<Statement> &scope) {
  std::vector<Statement> closing{{Statement::Kind::Intrinsic, "leave_mailboxes"}};
  for (Statement &s : scope) {
    closeMailboxes(s.body);
    if (s.kind == Statement::Kind::Shared && callsOn(scope, "open_mailbox", s.name) &&
        !callsOn(scope, "close_mailbox", s.name))
      closing.push_back(
          {Statement::Kind::Intrinsic, "close_mailbox", {load(s.name, {integer(0)})}});
  }
  if (closing.size() > 1)
    scope.insert(scope.end(), closing.begin(), closing.end());
}

} // namespace

void synchronizePhases(Module &module) {
  if (!module.persistent)
    return;
  for (Kernel &phase : module.kernels) {
    if (!phase.overlapsPrevious)
      phase.body.insert(phase.body.begin(), {Statement::Kind::Intrinsic, "await_previous_kernel"});
    phase.overlapsPrevious = true;
    closeMailboxes(phase.body);
  }
}

} // namespace fusec::planning
