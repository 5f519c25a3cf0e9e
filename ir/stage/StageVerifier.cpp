// What makes a program of stages well formed.
#include "ir/graph/GraphBuilder.h"
#include "ir/stage/Stage.h"
#include "ir/support/ExprParser.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringSet.h>

#include <algorithm>

namespace fusec {
namespace {

class StageVerifier {
public:
  void run(const StageProgram &program) {
    for (const Source &source : program.sources) {
      declare(source.name, source.shape);
      require(isPersistent(source.role) || source.role == Role::Argument ||
                  source.role == Role::Temporary,
              "a source is persistent, an argument or a table");
      if (isPersistent(source.role))
        updatable.insert(source.name);
    }
    for (const Stage &stage : program.stages) {
      subject = stage.name;
      require(stage.origin.op >= -1 && stage.origin.op < std::ssize(program.operators),
              "there is no operator {}", stage.origin.op);
      checkStage(stage);
      declare(stage.name, stage.shape);
    }
  }

private:
  template <typename... Args>
  void require(bool holds, fmt::format_string<Args...> pattern, Args &&...arguments) const {
    if (!holds)
      fail("in '{}': {}", subject, formatArguments(pattern, fmt::make_format_args(arguments...)));
  }

  void checkAxes(const Shape &axes, bool isTensor) const {
    double elements = 1;
    for (const Axis &axis : axes) {
      require(axis.size >= 1, "the axis {} is empty", axis.name);
      require(std::ranges::count(axes, axis.name, &Axis::name) == 1, "two axes are called {}",
              axis.name);
      require(axis.name != combinedName && axis.name != "block" && axis.name != "thread",
              "no axis may be called {}", axis.name);
      elements *= static_cast<double>(axis.size);
    }
    require(!isTensor || elements <= maxTensorElements,
            "{:.0f} elements are more than the limit, {}", elements, maxTensorElements);
  }

  void declare(const std::string &name, const Shape &shape) {
    subject = name;
    auto isAllowed = [](char c) { return llvm::isAlnum(c) || c == '_' || c == '.'; };
    require(!name.empty() && std::ranges::all_of(name, isAllowed),
            "a name has only letters, digits, '_' and '.'");
    checkAxes(shape, true);
    require(shapes.try_emplace(name, &shape).second, "the name is taken");
  }

  void checkLayout(const Stage &stage) const {
    const auto &[vector, channel, cut, slabs, pitch, halo, hasSigns] = stage.layout;
    require(!outlivesStep(stage), "what outlives the step is row-major");
    require(vector >= 0 && channel >= 0 && vector != channel && cut != vector && cut != channel,
            "a layout has different axes as its vector, its channel and its cut");
    if (cut < 0)
      return require(stage.layout ==
                         Layout{.vector = vector, .channel = channel, .hasSigns = hasSigns},
                     "slabs need an axis to cut");
    require(!hasSigns, "slabs have no signs");
    require(slabs > 1 && vectorLength % slabs == 0 && pitch >= 1,
            "an axis is cut into 2, 4 or 8 slabs of a row or more");
    require(std::min(halo[0], halo[1]) >= 0 && std::max(halo[0], halo[1]) <= slabs * pitch,
            "a halo reaches at most across all the slabs");
  }

  void checkStage(const Stage &stage) {
    if (stage.layout != Layout())
      checkLayout(stage);
    require(!isPersistent(stage.role) && stage.role != Role::Argument,
            "a stage is a temporary, a result or a log");
    require(stage.reduction.empty() == (stage.combiner == Combiner::None),
            "a stage has reduction axes if and only if it has a combiner");
    require(!stage.finish || stage.combiner != Combiner::None, "only a reduction has a finish");
    if (isPair(stage.combiner)) {
      require(!outlivesStep(stage), "a pair of reductions has only partial results");
      pairs.insert(stage.name);
    }
    Shape all = stage.shape;
    all.append(stage.reduction);
    checkAxes(stage.reduction, true);
    checkAxes(all, false);
    checkFormula(stage.body, all, false);
    if (stage.finish)
      checkFormula(stage.finish, stage.shape, true);
    if (stage.updates.empty())
      return;
    require(updatable.erase(stage.updates),
            "'{}' is not a persistent source, or another stage updates it", stage.updates);
    require(*shapes[stage.updates] == stage.shape, "it updates '{}', which has the shape {}",
            stage.updates, printShape(*shapes[stage.updates]));
  }

  void checkFormula(const Expr &formula, const Shape &axes, bool isFinish) const {
    require(formula && formula->type == Type::Float, "its value must be a float");
    visit(formula, [&](const Expr &e) {
      std::string problem = typeProblem(*e);
      require(problem.empty(), "{}", problem);
      if (e->prim == Prim::Var)
        require(e->type == Type::Int ? findAxis(axes, e->name) >= 0
                                     : isFinish && e->name == combinedName,
                "there is no variable '{}' here", e->name);
      if (e->prim == Prim::Call)
        require(!e->name.starts_with("lane_") && e->name != "bits_of" && e->name != "cycle_count" &&
                    e->name != "starts_cold",
                "only a kernel may call {}", e->name);
      if (e->type == Type::Int && (e->prim == Prim::Div || e->prim == Prim::Mod))
        require(e->args[1]->prim == Prim::Int && e->args[1]->integer > 0,
                "an index may only be divided by a positive constant");
      if (e->prim != Prim::Load)
        return;
      const Shape *shape = shapes.lookup(e->name);
      require(shape != nullptr, "it loads '{}', which is not defined before it", e->name);
      require(!pairs.contains(e->name), "it loads '{}', which has only partial results", e->name);
      require(shape->size() == e->args.size(), "'{}' takes {} indices, not {}", e->name,
              shape->size(), e->args.size());
    });
  }

  std::string subject;
  llvm::StringMap<const Shape *> shapes;
  llvm::StringSet<> updatable, pairs;
};

} // namespace

Precision coarsestPrecision(const StageProgram &program, Precision ofStep) {
  for (Precision precision : {Precision::Bf16, Precision::Tf32, Precision::F16})
    if (ofStep == precision || std::ranges::any_of(program.stages, [&](const Stage &stage) {
          return stage.origin.precision == precision;
        }))
      return precision;
  return Precision::F32;
}

void verifyStages(const StageProgram &program) { StageVerifier().run(program); }

} // namespace fusec
