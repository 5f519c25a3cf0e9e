#include "runtime/sweep/Statistics.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <numeric>

namespace fusec::sweep {

/// P(|T| > t) at angle = atan(t / sqrt(freedom)), where it is a finite series in the cosine.
static double tailAt(double angle, int64_t freedom) {
  double cosine = std::cos(angle), term = freedom % 2 == 1 ? cosine : 1, sum = 0;
  for (int64_t power = freedom % 2; power <= freedom - 2; power += 2) {
    sum += term;
    term *= cosine * cosine * static_cast<double>(power + 1) / static_cast<double>(power + 2);
  }
  sum *= std::sin(angle);
  return std::clamp(1 - (freedom % 2 == 1 ? (angle + sum) * 2 / std::numbers::pi : sum), 0.0, 1.0);
}

static double criticalT(int64_t freedom) {
  double low = 0, high = std::numbers::pi / 2;
  while (high - low > 1e-13) {
    double middle = (low + high) / 2;
    (tailAt(middle, freedom) > 0.05 ? low : high) = middle;
  }
  return std::tan(low) * std::sqrt(freedom);
}

Estimate estimateMean(std::span<const double> values, double resolution) {
  auto count = static_cast<double>(values.size());
  Estimate estimate{std::accumulate(values.begin(), values.end(), 0.0) / count};
  int64_t freedom = std::ssize(values) - 1;
  if (freedom == 0)
    return estimate;
  double squares = 0;
  for (double value : values)
    squares += (value - estimate.mean) * (value - estimate.mean);
  double variance = std::max(squares / (count - 1), resolution * resolution / 12);
  double error = std::sqrt(variance / count);
  estimate.margin = criticalT(freedom) * error;
  estimate.p = tailAt(std::atan2(std::abs(estimate.mean), error * std::sqrt(freedom)), freedom);
  return estimate;
}

std::vector<double> adjustForMany(const std::vector<double> &ps) {
  std::vector<size_t> order(ps.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return ps[i]; });
  std::vector<double> adjusted(ps.size());
  double least = 0;
  for (size_t rank = 0; rank < order.size(); ++rank) {
    least = std::max(least, ps[order[rank]] * static_cast<double>(ps.size() - rank));
    adjusted[order[rank]] = std::min(least, 1.0);
  }
  return adjusted;
}

} // namespace fusec::sweep
