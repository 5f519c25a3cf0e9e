// The planner's arithmetic, against brute force on random inputs.
#include "ir/support/Index.h"
#include "passes/schedule/Allocation.h"

#include <gtest/gtest.h>

#include <array>
#include <optional>
#include <random>

namespace fusec::plantest {
namespace {

using planning::allocateRanges;
using planning::LiveRange;

/// `free` has no extent, so it takes negative values too.
const Extents extents{{"i", 6}, {"j", 4}, {"unit", 1}};
const Expr i = variable("i"), j = variable("j");

using Point = std::map<std::string, int64_t>;

/// Empty where the IR leaves the value open: when a negative number is divided.
std::optional<int64_t> evaluate(const Expr &e, const Point &point) {
  if (e->args.empty())
    return e->prim == Prim::Var ? point.at(e->name) : e->integer;
  std::optional<int64_t> a = evaluate(e->args[0], point);
  if (!a)
    return {};
  if (e->prim == Prim::Neg)
    return -*a;
  if (e->prim == Prim::Select)
    return evaluate(e->args[*a ? 1 : 2], point);
  std::optional<int64_t> b = evaluate(e->args[1], point);
  if (!b || (*a < 0 && (e->prim == Prim::Div || e->prim == Prim::Mod)))
    return {};
  switch (e->prim) {
  case Prim::Add:
    return *a + *b;
  case Prim::Sub:
    return *a - *b;
  case Prim::Mul:
    return *a * *b;
  case Prim::Div:
    return *a / *b;
  case Prim::Mod:
    return *a % *b;
  case Prim::Less:
    return *a < *b;
  case Prim::LessEqual:
    return *a <= *b;
  case Prim::Equal:
    return *a == *b;
  default:
    return std::min(*a, *b);
  }
}

class Dice {
public:
  int between(int low, int high) { return low + static_cast<int>(engine() % (high - low + 1)); }

  Expr index(int depth) {
    constexpr const char *names[] = {"i", "i", "j", "j", "unit", "free"};
    if (depth == 0)
      return between(0, 3) == 0 ? integer(between(-3, 9)) : variable(names[between(0, 5)]);
    Expr a = index(depth - 1), b = index(between(0, depth - 1));
    int k = between(1, 6);
    auto comparison = std::array{Prim::Less, Prim::LessEqual, Prim::Equal}[between(0, 2)];
    return std::array{a + b,
                      a - b,
                      a * b,
                      a * k + b,
                      a / k,
                      a % k,
                      -a,
                      a / k * k + b + a % k,
                      call("imin", {a, b}),
                      select(binary(comparison, a, b), a, j + k)}[between(0, 9)];
  }

private:
  std::mt19937 engine;
};

std::string simplified(const Expr &e) { return printExpr(simplify(e, extents)); }

TEST(Substitution, ReplacesAllVariablesAtOnce) {
  // Folding leaves only the new i, which is not the i that becomes 0.
  EXPECT_EQ(printExpr(substitute(i * 4 + j, {{"i", integer(0)}, {"j", i}})), "i");
  EXPECT_EQ(printExpr(substitute(-j, {{"i", integer(0)}, {"j", -i}})), "i");
}

TEST(Index, SimplifyKeepsEveryValue) {
  Dice dice;
  int compared = 0, changed = 0;
  for (int trial = 0; trial < 1500; ++trial) {
    Expr before = dice.index(dice.between(1, 4));
    Expr after = simplify(before, extents);
    changed += sameExpr(before, after) ? 0 : 1;
    for (int n = 0; n < 6 * 4 * 3; ++n) {
      Point point{{"i", n % 6}, {"j", n / 6 % 4}, {"unit", 0}, {"free", n / 24 * 7 - 5}};
      std::optional<int64_t> expected = evaluate(before, point);
      if (!expected)
        continue;
      ++compared;
      ASSERT_EQ(evaluate(after, point), expected)
          << printExpr(before) << " became " << printExpr(after) << " at "
          << testing::PrintToString(point);
    }
  }
  EXPECT_GT(compared, 50'000);
  EXPECT_GT(changed, 750);
}

TEST(Index, SimplifyUsesTheExtents) {
  EXPECT_EQ(simplified((i * 4 + j) / 4), "i");
  EXPECT_EQ(simplified((i * 4 + j) % 4), "j");
  EXPECT_EQ(simplified(i / 4 * 4 + i % 4), "i");
  EXPECT_EQ(simplified(i + variable("unit")), "i");
  EXPECT_EQ(simplified(call("imin", {i, integer(5)})), "i");
  EXPECT_EQ(simplified(select(less(i + j, integer(9)), i, j)), "i");
  EXPECT_EQ(simplified(less(i + j, integer(8))), "i + j < 8");
  EXPECT_EQ(simplified(variable("free") % 4), "free % 4");
}

TEST(Index, LinearFormCollectsTerms) {
  LinearForm form = linearForm((i + 2) * 3 - j - i + j, extents);
  ASSERT_EQ(form.terms.size(), 1U);
  EXPECT_TRUE(sameExpr(form.terms[0].atom, i));
  EXPECT_EQ(form.terms[0].factor, 2);
  EXPECT_EQ(form.constant, 6);
}

TEST(Allocation, ValuesThatNeverMeetShareMemory) {
  int64_t a = -1, b = -1, c = -1;
  EXPECT_EQ(allocateRanges({{100, 0, 1, &a}, {30, 1, 2, &b}, {90, 2, 3, &c}}, 64), 192);
  EXPECT_EQ(a, 0);
  EXPECT_EQ(b, 128);
  EXPECT_EQ(c, 0);
  EXPECT_EQ(allocateRanges({}, 64), 0);
}

TEST(Allocation, LiveValuesNeverOverlap) {
  Dice dice;
  for (int trial = 0; trial < 300; ++trial) {
    int alignment = 1 << dice.between(0, 5);
    std::vector<int64_t> offsets(dice.between(1, 20), -1);
    std::vector<LiveRange> ranges;
    for (int64_t &offset : offsets) {
      int first = dice.between(0, 9);
      ranges.push_back({dice.between(1, 200), first, first + dice.between(0, 4), &offset});
    }
    int64_t whole = allocateRanges(ranges, alignment);
    for (const LiveRange &a : ranges) {
      ASSERT_TRUE(*a.offset >= 0 && *a.offset % alignment == 0 && *a.offset + a.size <= whole);
      for (const LiveRange &b : ranges) {
        bool meet = &a != &b && a.first <= b.last && b.first <= a.last;
        ASSERT_FALSE(meet && *a.offset <= *b.offset && *b.offset < *a.offset + a.size);
      }
    }
  }
}

} // namespace
} // namespace fusec::plantest
