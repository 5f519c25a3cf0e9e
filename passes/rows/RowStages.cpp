#include "passes/rows/RowStages.h"

#include "passes/fuse/Rewriting.h"
#include "passes/rows/InverseIndex.h"
#include "passes/rows/LongReductions.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::planning {
namespace {

/// Sorting an entry takes about as long as so many tests.
constexpr int64_t testsPerSortedEntry = 64;
/// And so do the launches that an index adds.
constexpr double gpuTestsPerLaunches = 1 << 22, cpuTestsPerLaunches = 1 << 14;
/// Of an expression that is computed again in each of its readers.
constexpr int mostNodesOfSubscript = 100, mostRepeatedNodes = 400, costliestSubscript = 16;
constexpr int costliestRepeated = 40, costliestInGather = 2;

int sizeOf(const Expr &root) {
  int count = 0;
  visit(root, [&](const Expr &) { ++count; });
  return count;
}

bool isInlinable(const Stage &stage) {
  return stage.combiner == Combiner::None && stage.updates.empty() &&
         stage.type == ElementType::F32;
}

bool isPlainCopy(const Stage &stage) {
  return isInlinable(stage) && stage.body->prim == Prim::Load &&
         llvm::none_of(stage.body->args, readsData);
}

/// Replaces the loads of these elementwise stages.
void inlineLoads(Stage &stage, const std::map<std::string, const Stage *> &inlined) {
  for (Expr *root : {&stage.body, &stage.finish}) {
    if (!*root)
      continue;
    Expr replaced = rewrite(*root, [&](const Expr &e) {
      auto read = e->prim == Prim::Load ? inlined.find(e->name) : inlined.end();
      return read == inlined.end()
                 ? e
                 : substitute(read->second->body, bindAxes(read->second->shape, e->args));
    });
    if (&*replaced != &**root)
      *root = simplify(replaced, extentsOf(stage));
  }
}

/// Slices, casts and broadcasts of a list of edges become part of the subscripts that read them.
void inlineSubscripts(StageProgram &program) {
  std::set<std::string> wanted;
  auto want = [&](const Expr &root) {
    visit(root, [&](const Expr &e) { wanted.insert(e->prim == Prim::Load ? e->name : ""); });
  };
  for (const Stage &stage : llvm::reverse(program.stages)) {
    for (const Key &key : keyedForm(stage).keys)
      want(key.subscript);
    visitLoads(stage, [&](const Expr &e) { llvm::for_each(e->args, want); });
    if (wanted.contains(stage.name) && isInlinable(stage))
      want(stage.body);
  }
  std::map<std::string, const Stage *> inlined;
  for (Stage &stage : program.stages) {
    bool gathers = false;
    visitLoads(stage, [&](const Expr &e) { gathers |= llvm::any_of(e->args, readsData); });
    // A matrix product keeps its loads.
    if (gathers || stage.combiner != Combiner::Sum || stage.body->prim != Prim::Mul)
      inlineLoads(stage, inlined);
    if (wanted.contains(stage.name) && isInlinable(stage) &&
        sizeOf(stage.body) <= mostNodesOfSubscript &&
        arithmeticCost(stage.body) <= costliestSubscript)
      inlined[stage.name] = &stage;
  }
}

/// The tests that an index saves a stage, or 0 if it costs more than that.
double testsSaved(const Stage &stage, bool asked) {
  if (stage.origin.direction == Direction::Update || keyedForm(stage).keys.empty())
    return 0;
  Bindings names;
  InverseIndex index = inverseIndexOf(stage, names);
  int64_t terms = elementCount(stage.reduction), rows = elementCount(index.rows),
          entries = elementCount(index.entries);
  int64_t choices = std::min(terms, rows / (entries / terms)),
          width = elementCount(stage.shape) / rows;
  if (16 * entries > maxTensorElements ||
      (!asked && (choices < 4 || choices * width < testsPerSortedEntry)))
    return 0;
  return static_cast<double>(elementCount(stage.shape)) * static_cast<double>(terms);
}

/// Takes out what a stage sums over beside the entries, as a stage that has a value for each entry.
std::optional<Stage> takeInnerSum(Stage &stage, const std::string &name) {
  KeyedForm form = keyedForm(stage);
  Bindings decided;
  Guards keys;
  std::set<std::string> ofKeys;
  for (const Key &key : form.keys) {
    decided[key.axis] = key.subscript;
    keys.push_back(equal(key.subscript, variable(key.axis)));
    ofKeys.merge(variablesOf(key.subscript));
  }
  Stage inner{name,
              {},
              {},
              stage.combiner,
              substitute(guarded(form.guards, form.term, identityOf(stage.combiner)), decided)};
  inner.origin = stage.origin;
  Shape entries;
  for (const Axis &axis : stage.reduction)
    (ofKeys.contains(axis.name) ? entries : inner.reduction).push_back(axis);
  if (elementCount(inner.reduction) == 1 || stage.combiner == Combiner::Argmax)
    return {};
  inner.shape = entries;
  llvm::copy_if(stage.shape, std::back_inserter(inner.shape),
                [&](const Axis &axis) { return !decided.contains(axis.name); });
  stage.reduction = entries;
  stage.body = guarded(keys, load(name, ownIndices(inner.shape)), identityOf(stage.combiner));
  return inner;
}

void removeUnread(StageProgram &program) {
  std::set<std::string> read;
  for (const Stage &stage : llvm::reverse(program.stages))
    if (outlivesStep(stage) || read.contains(stage.name))
      visitLoads(stage, [&](const Expr &e) { read.insert(e->name); });
  std::erase_if(program.stages, [&](const Stage &stage) {
    return !outlivesStep(stage) && !read.contains(stage.name);
  });
}

/// Each goes just before its first reader, where it meets the others with its key. One whose
/// terms are a stage of their own stays with them.
void sinkKeyed(std::vector<Stage> &stages, std::set<std::string> keyed) {
  for (const Stage &stage : stages)
    if (stage.origin.direction == Direction::Backward && isPlainCopy(stage) &&
        keyed.contains(stage.body->name))
      keyed.insert(stage.name);
  for (auto stage = stages.end(); stage != stages.begin(); --stage) {
    if (!keyed.contains(stage[-1].name) ||
        (stage - 1 != stages.begin() && stage[-2].name.starts_with(stage[-1].name + ".terms")))
      continue;
    auto comesLater = [&, &own = stage[-1]](const Stage &other) {
      bool reads = false;
      visitLoads(other, [&](const Expr &e) { reads |= e->name == own.name; });
      return reads || other.origin.direction != own.origin.direction;
    };
    std::rotate(stage - 1, stage, std::find_if(stage, stages.end(), comesLater));
  }
}

bool isGather(const Access &access) { return llvm::any_of(access.load->args, readsData); }

class RoleFinder {
public:
  RoleFinder(const StageProgram &program, const std::set<std::string> &keyed,
             const std::set<std::string> &joins)
      : dataflow(program), keyed(keyed), joins(joins), facts(dataflow.size()) {
    for (int id = dataflow.stageCount; id-- > 0;) {
      const Stage &stage = program.stages[id];
      if (Bindings names; keyed.contains(stage.name))
        allEntries.push_back(inverseIndexOf(stage, names).entries);
      for (const Access &access : dataflow[id].accesses)
        facts[access.tensor].isGathered |=
            isGather(access) || (isPlainCopy(stage) && facts[id].isGathered);
    }
  }

  std::vector<RowRole> run() {
    for (int id = 0; id < dataflow.stageCount; ++id)
      roles.push_back(roleOf(id));
    return std::move(roles);
  }

private:
  /// The last three count in what is repeated in the stage.
  struct Facts {
    bool isGathered = false; ///< Another stage reads it at a subscript that is data.
    bool isOnEntries = false;
    bool readsScore = false; ///< A stage of its direction that is RowRole::OfEntries.
    int nodes = 0, cost = 0;
    int costOfEach = 0;             ///< Without what is computed once for several of its elements.
    std::set<int> largeInputs = {}; ///< As large as it is, and not gathered by it.
  };

  [[nodiscard]] bool isRepeated(int id) const {
    return id < std::ssize(roles) && roles[id] == RowRole::Repeated;
  }

  /// The most entries of an index whose axes the stage has, by their sizes, or 0.
  [[nodiscard]] int64_t entriesOf(const Stage &stage) const {
    int64_t most = 0;
    for (const Shape &entries : allEntries)
      if (llvm::all_of(entries, [&](const Axis &axis) {
            return std::ranges::count(stage.shape, axis.size, &Axis::size) > 0;
          }))
        most = std::max(most, elementCount(entries));
    return most;
  }

  /// Returns whether the stage gathers, or reads one that is on the entries.
  bool noteInputs(int id) {
    const TensorInfo &tensor = dataflow[id];
    Facts &own = facts[id];
    own.nodes = sizeOf(tensor.stage->body);
    own.cost = own.costOfEach = tensor.bodyCost;
    visitLoads(*tensor.stage, [&](const Expr &e) {
      if (int read = dataflow.ids.at(e->name); isRepeated(read)) {
        own.nodes += facts[read].nodes;
        own.cost += facts[read].cost;
        own.costOfEach += dataflow[read].elements < tensor.elements ? 0 : facts[read].costOfEach;
      }
    });
    bool gathers = false;
    for (const Access &access : tensor.accesses) {
      const Facts &read = facts[access.tensor];
      gathers |= isGather(access) || read.isOnEntries;
      if (read.isOnEntries &&
          dataflow[access.tensor].stage->origin.direction == tensor.stage->origin.direction)
        own.readsScore |= !isRepeated(access.tensor) || read.readsScore;
      if (isGather(access) || dataflow[access.tensor].elements < tensor.iterations)
        continue;
      if (isRepeated(access.tensor))
        own.largeInputs.insert(read.largeInputs.begin(), read.largeInputs.end());
      else
        own.largeInputs.insert(access.tensor);
    }
    return gathers;
  }

  RowRole roleOf(int id) {
    const TensorInfo &tensor = dataflow[id];
    const Stage &stage = *tensor.stage;
    if (keyed.contains(stage.name))
      return RowRole::Keyed;
    if (joins.contains(stage.name))
      return RowRole::Join;
    bool gathers = noteInputs(id);
    Facts &own = facts[id];
    bool mayRepeat = isInlinable(stage) && !outlivesStep(stage) && own.nodes <= mostRepeatedNodes;
    int64_t entries = entriesOf(stage);
    own.isOnEntries = entries > 0 && gathers &&
                      (tensor.iterations == entries || own.largeInputs.size() <= 1) &&
                      !tensor.isMatrixProduct() && stage.role != Role::Log &&
                      stage.origin.direction != Direction::Update && stage.updates.empty();
    if (own.isOnEntries)
      return mayRepeat && (tensor.elements > entries || !own.readsScore || isPlainCopy(stage))
                 ? RowRole::Repeated
                 : RowRole::OfEntries;
    // What is gathered would be computed once for each entry. That pays if it saves a gather.
    bool pays = own.isGathered
                    ? own.largeInputs.size() == 1 && own.costOfEach <= costliestInGather &&
                          own.cost <= costliestRepeated &&
                          facts[*own.largeInputs.begin()].isGathered && tensor.rank > 1
                    : own.largeInputs.size() <= 1 && own.cost <= costliestRepeated;
    return mayRepeat && !gathers && pays ? RowRole::Repeated : RowRole::Dense;
  }

  Dataflow dataflow;
  const std::set<std::string> &keyed, &joins;
  std::vector<Facts> facts;
  std::vector<Shape> allEntries;
  std::vector<RowRole> roles;
};

} // namespace

bool RowStages::isInlined(int stage) const {
  return roles[stage] == RowRole::Repeated || isPlainCopy(program.stages[stage]);
}

std::optional<RowStages> prepareForRows(StageProgram program, const Target &target, bool asked) {
  inlineSubscripts(program);
  Dataflow dataflow(program);
  std::set<std::string> keyed;
  std::vector<Stage> stages;
  double saved = 0;
  for (Stage stage : program.stages) {
    if (double tests = testsSaved(stage, asked); tests > 0) {
      saved += tests;
      if (std::optional<Stage> inner =
              takeInnerSum(stage, freshName(stage.name + ".terms", dataflow)))
        stages.push_back(std::move(*inner));
      if (outlivesStep(stage) &&
          stage.role != Role::Result) { // Other kernels write logs and updates.
        stages.push_back({freshName(stage.name + ".rows", dataflow), stage.shape, stage.reduction,
                          stage.combiner, stage.body, stage.finish});
        stages.back().origin = stage.origin;
        keyed.insert(stages.back().name);
        stage.body = load(stages.back().name, ownIndices(stage.shape));
        std::tie(stage.reduction, stage.combiner, stage.finish) =
            std::tuple(Shape(), Combiner::None, Expr());
      } else {
        keyed.insert(stage.name);
      }
    }
    stages.push_back(std::move(stage));
  }
  if (saved <= (asked ? 0 : target.cuda ? gpuTestsPerLaunches : cpuTestsPerLaunches))
    return {};
  program.stages = std::move(stages);
  removeUnread(program);
  sinkKeyed(program.stages, keyed);
  takeTotalsByRows(program, keyed);
  std::set<std::string> joins = cutLongReductions(program, keyed, target);
  std::vector<RowRole> roles = RoleFinder(program, keyed, joins).run();
  RowStages prepared{program, std::move(roles), program.stages};
  std::map<std::string, const Stage *> inlined;
  for (int id = 0; Stage & stage : prepared.whole) {
    inlineLoads(stage, inlined);
    if (prepared.isInlined(id++))
      inlined[stage.name] = &stage;
  }
  return prepared;
}

} // namespace fusec::planning
