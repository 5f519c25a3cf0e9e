// Student's t, for the few seeds that a sweep has.
#pragma once

#include <optional>
#include <span>
#include <vector>

namespace fusec::sweep {

struct Estimate {
  double mean = 0;
  std::optional<double> margin; ///< Half of the 95% confidence interval. One value has none.
  double p = 1;                 ///< Two-sided, of a true mean of 0.
};

/// Of at least one value. `resolution` is the step between possible values: a few that agree show
/// no more than that their spread is below it.
Estimate estimateMean(std::span<const double> values, double resolution = 0);

/// Holm's: the chance that any true null gets an adjusted p below a level is at most that level.
std::vector<double> adjustForMany(const std::vector<double> &ps);

} // namespace fusec::sweep
