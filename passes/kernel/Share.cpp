// Finds kernels that are equal but for their names, so that each is printed and compiled once.
#include "passes/kernel/Passes.h"

#include <tuple>

namespace fusec::planning {
namespace {

/// Replaces each name by a number, in the order of their first appearance, and drops comments.
class Anonymizer {
public:
  const std::string &numbered(const std::string &name) {
    return numbers.try_emplace(name, std::to_string(numbers.size())).first->second;
  }

  void run(std::vector<Statement> &statements) {
    std::erase_if(statements,
                  [](const Statement &s) { return s.kind == Statement::Kind::Comment; });
    for (Statement &s : statements) {
      if (s.kind != Statement::Kind::Intrinsic)
        s.name = numbered(s.name);
      for (Expr &arg : s.args)
        arg = rewrite(arg, [&](const Expr &e) {
          if (e->prim == Prim::Var)
            return variable(numbered(e->name), e->type);
          return e->prim == Prim::Load ? load(numbered(e->name), e->args) : e;
        });
      run(s.body);
    }
  }

private:
  std::map<std::string, std::string> numbers{{"block", "block"}, {"thread", "thread"}};
};

std::string anonymousText(Kernel kernel, const std::map<std::string, const Buffer *> &buffers) {
  Anonymizer anonymizer;
  Module alone;
  for (std::string &argument : kernel.arguments) {
    Buffer &buffer = alone.buffers.emplace_back(*buffers.at(argument));
    buffer.name = argument = anonymizer.numbered(argument);
    buffer.role = Role::Argument;
    buffer.storage = {};
  }
  anonymizer.run(kernel.body);
  kernel.name.clear();
  kernel.operators.clear();
  kernel.direction = {};
  alone.kernels.push_back(std::move(kernel));
  return printModule(alone);
}

} // namespace

void runAs(Kernel &kernel, const Kernel &original) {
  kernel.sameAs = original.function();
  kernel.body.clear();
  kernel.blocks = original.blocks;
  kernel.threads = original.threads;
  kernel.cluster = original.cluster;
  kernel.resident = original.resident;
  kernel.sharedBytes = original.sharedBytes;
  kernel.overlapsPrevious = original.overlapsPrevious;
  kernel.bytes = original.bytes;
  kernel.flops = original.flops;
}

void shareKernels(Module &module) {
  if (module.persistent) // Its phases are inlined into one kernel.
    return;
  std::map<std::string, const Buffer *> buffers;
  for (const Buffer &buffer : module.buffers)
    buffers[buffer.name] = &buffer;
  // Only kernels that agree in their figures are worth printing.
  std::map<std::tuple<int64_t, int64_t, int64_t, int64_t>, std::vector<Kernel *>> alike;
  for (Kernel &kernel : module.kernels)
    if (kernel.sameAs.empty())
      alike[{kernel.blocks, kernel.sharedBytes, kernel.bytes, kernel.flops}].push_back(&kernel);
  std::map<std::string, std::string> replaced;
  for (const auto &[figures, kernels] : alike) {
    std::map<std::string, const Kernel *> firsts;
    for (size_t i = 0; i < kernels.size() && kernels.size() > 1; ++i)
      if (auto [first, added] = firsts.try_emplace(anonymousText(*kernels[i], buffers), kernels[i]);
          !added) {
        runAs(*kernels[i], *first->second);
        replaced[kernels[i]->name] = first->second->name;
      }
  }
  for (Kernel &kernel : module.kernels)
    if (auto found = replaced.find(kernel.sameAs); found != replaced.end())
      kernel.sameAs = found->second;
}

} // namespace fusec::planning
