// What keeps any input from exhausting time, memory or the stack. docs/language.md lists these.
#pragma once

namespace fusec::limits {

constexpr unsigned sourceBytes = 16 << 20;
constexpr unsigned nameLength = 100;
constexpr unsigned arguments = 64;
constexpr int expressionDepth = 200;
constexpr int definitionDepth = 32;
constexpr int importDepth = 16;
/// Of an expression together with the definitions that it calls.
constexpr int expandedDepth = 600;
/// Names, numbers and calls in a model whose definitions are expanded.
constexpr int expandedTerms = 250'000;

} // namespace fusec::limits
