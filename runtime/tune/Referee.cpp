#include "runtime/tune/Referee.h"

#include <cmath>

namespace fusec {

/// Another order of additions can tip a ReLU or a pooling window that is within rounding of a tie.
/// That moves a few elements of a gradient by much, so tensors are compared by their norms.
static double toleranceOf(Precision precision) {
  return precision == Precision::F32 ? 0.01 : precision == Precision::Tf32 ? 0.05 : 0.15;
}

Referee::Referee(Device &device, const Graph &model, const StageProgram &program,
                 const Module &untuned)
    : device(device), inputs(model, program, {}), samples(device, inputs.samples),
      tolerance(toleranceOf(untuned.target.precision)), expected(run(untuned, nullptr)) {}

Values Referee::run(const Module &module, std::unique_ptr<Executable> executable) {
  LoadedStep step(device, module, {.executable = std::move(executable)});
  step.beginPass(samples, inputs.pass);
  for (const Buffer &buffer : module.buffers) {
    // The memory may still hold another plan's right results.
    std::vector<float> start(buffer.elements, isPersistent(buffer.role) ? 0 : NAN);
    if (auto source = inputs.sources.find(buffer.name); source != inputs.sources.end())
      start.assign(source->second.begin(), source->second.end());
    step.write(buffer.name, start);
  }
  step.run();
  Values results;
  for (const Buffer &buffer : module.buffers)
    if (buffer.role == Role::Log || inputs.sources.contains(buffer.name)) {
      std::vector<float> values = step.read(buffer.name);
      results[buffer.name].assign(values.begin(), values.end());
    }
  return results;
}

Mismatch Referee::compare(const Module &module, std::unique_ptr<Executable> executable) {
  Values actual = run(module, std::move(executable));
  for (const auto &[name, values] : expected) {
    if (actual[name].size() != values.size())
      return formatted("it does not give {}", name);
    std::vector<double> zeros(values.size());
    auto source = inputs.sources.find(name);
    const std::vector<double> &before = source == inputs.sources.end() ? zeros : source->second;
    double change = distanceBetween(values, before).norm;
    double error = distanceBetween(values, actual[name]).norm;
    // The second term is for a gradient that cancels, such as that of a bias before a batchnorm.
    if (!(error <= tolerance * (change + 1e-3 * distanceBetween(values, zeros).norm)))
      return formatted("{} differs from the untuned plan's by {:.2g}, where the step changes it by "
                       "{:.2g}",
                       name, error, change);
  }
  return std::nullopt;
}

} // namespace fusec
