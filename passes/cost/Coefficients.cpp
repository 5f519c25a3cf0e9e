#include "passes/cost/Coefficients.h"

namespace fusec::planning {

const Coefficients &coefficientsFor(const Target &target) {
#define FUSEC_ON_GPU(name, gpu, cpu, meaning) gpu,
#define FUSEC_ON_CPU(name, gpu, cpu, meaning) cpu,
  static constexpr Coefficients onGpu{FUSEC_COEFFICIENTS(FUSEC_ON_GPU)};
  static constexpr Coefficients onCpu{FUSEC_COEFFICIENTS(FUSEC_ON_CPU)};
  return target.cuda ? onGpu : onCpu;
}

std::span<const CoefficientName> coefficientNames() {
#define FUSEC_NAME(name, gpu, cpu, meaning) {#name, &Coefficients::name},
  static constexpr CoefficientName names[] = {FUSEC_COEFFICIENTS(FUSEC_NAME)};
  return names;
}

} // namespace fusec::planning
