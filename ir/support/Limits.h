// What keeps any input from exhausting time, memory or the stack. docs/language.md lists these.
#pragma once

namespace fusec::limits {

constexpr unsigned sourceBytes = 16 << 20;
constexpr unsigned nameLength = 100;
constexpr unsigned arguments = 64;
constexpr unsigned constants = 1000;
constexpr int expressionDepth = 200;
constexpr int definitionDepth = 32;
constexpr int importDepth = 16;
/// Of an expression together with the definitions that it calls.
constexpr int expandedDepth = 600;
/// Names, numbers and calls in a model whose definitions are expanded.
constexpr int expandedTerms = 250'000;
/// In one formula: the indices of one list, its terms, and the elements of a constant tensor.
constexpr unsigned indices = 12, formulaTerms = 20'000, constantElements = 2048;
/// Floats hold all whole numbers up to this: subscripts that are data, and positions of maxima.
constexpr int wholeFloats = 1 << 24;
/// Calls and operators in the pattern of a rule, and in its replacement.
constexpr unsigned patternCalls = 24, replacementCalls = 256;
constexpr unsigned rules = 1000;
/// Rules may take this many rounds, and one more for each node of the model.
constexpr unsigned ruleRounds = 200;
/// Rules may make a model of n nodes grow to ruleGrowth * (n + 50).
constexpr unsigned ruleGrowth = 20;

} // namespace fusec::limits
