// What a parsed model reads and gives. Its outputs are "output" or several "output.<name>", then
// "loss" if it states one, then each "metric.<name>".
#pragma once

#include "ir/graph/Graph.h"

namespace fusec {

inline const std::string lossName = "loss", metricPrefix = "metric.";

bool isPrediction(const std::string &output);
/// Whether the only prediction is a softmax on [n, c]. Evaluation then gives the scores before it.
bool isClassifier(const Graph &model);
bool statesLoss(const Graph &model);

/// The model without its loss and metrics.
Graph predictionsOf(Graph model);
/// What a test needs: the loss, the metrics and a classifier's output.
Graph testedPartOf(Graph model);

/// What a data set calls an Input or a Target: the name of its line.
std::string fieldName(const Node &node);
/// Whether it comes from the Feed's fields, and not from its images or labels.
inline bool isInRecord(const Node &node) { return node.attributes.contains("offset"); }
/// The sizes of a sample as it is stored: without the axis of a target's classes.
std::vector<int64_t> storedSizes(const Node &node);

} // namespace fusec
