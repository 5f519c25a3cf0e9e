#include "passes/Pipeline.h"

#include "ir/language/Model.h"
#include "ir/stage/SubscriptChecks.h"
#include "passes/step/Lowering.h"
#include "passes/step/Passes.h"

namespace fusec {

using namespace step;

std::span<const Pass<Graph>> graphPasses() {
  constexpr bool optional = true;
  static constexpr Pass<Graph> passes[] = {
      {"expand", "Replace each definition by its body, and create the parameters",
       [](Graph &graph, StepKind) { graph = expandDefinitions(graph); }},
      {"freeze", "Take the tensors of frozen groups out of training", freezeTensors},
      {"choose-mode", "Keep what training needs, or what evaluation needs", chooseMode},
      {"whole-numbers", "Compute with whole numbers in 64 bits, inside their readers",
       computeWholeNumbers},
      {"loss", "Keep each sample's loss, or its outputs and metrics", addLoss},
      {"absorb-flatten", "Let linear layers read what was flattened", absorbFlatten, optional},
      {"split-products", "Make each factor of a sum of products a plain load", splitProducts,
       optional},
      {"simplify", "Fold constants, share equal nodes, drop dead ones and find variances", simplify,
       optional},
      {"guard-roots", "Give a norm or a deviation the slope 0 where it is 0", guardRoots},
      {"keep-exact", "Round as written where a floor, a comparison or a result shows the last bit",
       keepExact},
      {"split-batch", "Build statistics of the batch from those of each sample",
       splitBatchStatistics, optional},
      {"gradients", "Derive the backward pass", addGradients},
      {"split-variances", "Do as split-batch with the variances that it has left whole",
       splitBatchVariances, optional},
      {"expand-statistics", "Spell out variances and groups, and leave out padding samples",
       expandStatistics},
      {"factor", "Move small factors out of sums and away from large tensors", factorProducts,
       optional},
      {"optimizer", "Turn each parameter's gradient into its update", addOptimizer},
  };
  return passes;
}

StageProgram lowerToStages(const Graph &graph) { return Lowering(graph).run(); }

std::span<const Pass<StageProgram>> stagePasses() {
  static constexpr Pass<StageProgram> passes[] = {
      {"remove-dead-stages", "Drop the stages that nothing reads", removeDeadStages},
      {"check-subscripts", "Count, for each sample, the subscripts from data that name no element",
       [](StageProgram &program, StepKind kind) {
         if (kind == StepKind::Train || kind == StepKind::Evaluate)
           addSubscriptChecks(program, Role::Log);
       }},
      {"mark-boundaries", "Mark the values that pass between operators", markBoundaries},
  };
  return passes;
}

StageProgram buildStep(Graph graph, StepKind kind, const PassObserver &observer,
                       Precision precision) {
  graph.recipe.precision = precision;
  for (const Pass<Graph> &pass : graphPasses()) {
    pass.run(graph, kind);
    if (observer.graph)
      observer.graph(pass.name, graph);
  }
  StageProgram program = lowerToStages(graph);
  if (observer.stages)
    observer.stages("lower", program);
  for (const Pass<StageProgram> &pass : stagePasses()) {
    pass.run(program, kind);
    if (observer.stages)
      observer.stages(pass.name, program);
  }
  verifyStages(program);
  return program;
}

} // namespace fusec
