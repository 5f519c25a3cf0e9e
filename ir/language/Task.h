// A model's `output`, `loss` and `metric` statements, and where its inputs and targets are stored.
#pragma once

#include "ir/language/Evaluator.h"

namespace fusec {

class TaskReader {
public:
  /// `statements` are all of the model's.
  TaskReader(GraphBuilder &builder, Evaluator &evaluator,
             const std::vector<ModelStatement> &statements);

  void read(const ModelStatement &statement, const Scope &scope);
  /// Checks the whole, drops what it does not need, and gives each input and target its place.
  void finish(const Location &end);

private:
  void addUsualMetrics();
  void checkClassifier();
  void placeFields();

  GraphBuilder &builder;
  Graph &graph;
  Evaluator &evaluator;
  int64_t predictions;
  std::map<std::string, Location> places; ///< Of each output's statement.
};

} // namespace fusec
