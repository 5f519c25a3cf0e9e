// The passes of a step. passes/Pipeline.cpp puts them in order and says what each does.
#pragma once

#include "passes/Pipeline.h"

namespace fusec::step {

void freezeTensors(Graph &graph, StepKind kind);
void chooseMode(Graph &graph, StepKind kind);
void computeWholeNumbers(Graph &graph, StepKind kind);
void addLoss(Graph &graph, StepKind kind);
void absorbFlatten(Graph &graph, StepKind kind);
void splitProducts(Graph &graph, StepKind kind);
void simplify(Graph &graph, StepKind kind);
void guardRoots(Graph &graph, StepKind kind);
void keepExact(Graph &graph, StepKind kind);
void splitBatchStatistics(Graph &graph, StepKind kind);
void addGradients(Graph &graph, StepKind kind);
void splitBatchVariances(Graph &graph, StepKind kind);
void expandStatistics(Graph &graph, StepKind kind);
void factorProducts(Graph &graph, StepKind kind);
void addOptimizer(Graph &graph, StepKind kind);

void removeDeadStages(StageProgram &program, StepKind kind);
void markBoundaries(StageProgram &program, StepKind kind);

} // namespace fusec::step
