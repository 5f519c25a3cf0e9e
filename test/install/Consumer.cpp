// A program that uses the public headers, and files that release 0.1 saved.
//
// usage: consumer FOLDER_OF_0.1'S_FILES DATA
#include "codegen/Printers.h"
#include "codegen/export/Export.h"
#include "ir/language/Model.h"
#include "ir/language/Recipe.h"
#include "passes/Rules.h"
#include "runtime/files/Safetensors.h"
#include "runtime/train/Trainer.h"
#include "runtime/verify/Verify.h"

#include <cmath>
#include <cstdio>

using namespace fusec;

namespace {

void expect(bool holds, const std::string &what) {
  if (!holds)
    fail("expected {}", what);
}

bool has(const std::string &text, const char *part) { return text.find(part) != std::string::npos; }

void expectNear(const SavedTensors &now, const SavedTensors &released) {
  expect(now.tensors.size() == released.tensors.size(), "the same tensors");
  for (const auto &[name, tensor] : released.tensors)
    for (size_t i = 0; i < tensor.values.size(); ++i)
      expect(std::abs(now.tensors.at(name).values.at(i) - tensor.values[i]) < 2e-4F,
             "the released values of " + name);
}

/// A device of the user's own has to implement only compile(), and its code only launch().
class CountingDevice : public Device {
public:
  CountingDevice() : Device(Target::cpu(), "counting") {}

  std::unique_ptr<Executable> compile(const Module &module, const std::string &source) override {
    auto code = std::make_unique<Counted>();
    code->inner = cpu->compile(module, source);
    code->launches = &launches;
    return code;
  }

  int launches = 0;

private:
  struct Counted : Executable {
    void launch(size_t kernel, const Feed *feed, int slot,
                std::span<float *const> arguments) override {
      ++*launches;
      inner->launch(kernel, feed, slot, arguments);
    }
    std::unique_ptr<Executable> inner;
    int *launches = nullptr;
  };
  std::unique_ptr<Device> cpu = openCpuDevice(1);
};

void compileAndPrint(const Graph &model) {
  verifyGraph(parseGraph(makeSource("graph", printGraph(model))));
  StageProgram program = buildStep(model, StepKind::Train);
  verifyStages(parseStages(makeSource("stages", printStages(program))));
  Plan plan = planKernels(program, {Target::typicalCuda(90), FuseLevel::None});
  verifyModule(parseModule(makeSource("kernels", printModule(plan.module))));
  expect(plan.reports.size() == plan.module.kernels.size(), "a report for each kernel");
  expect(has(printSource(plan.module), "__global__"), "CUDA");
  expect(has(exports::printTorch(model, ""), "nn.Module"), "a PyTorch module");
}

void checkRecipe(const Recipe &recipe) {
  const std::map<std::string, double> settings = {
      {"lr", 0.05}, {"momentum", 0.9}, {"nesterov", 1}, {"weight_decay", 0.01}};
  expect(recipe.optimizer.name == "sgd" && optimizerOf(recipe).settings == settings &&
             recipe.schedule == "onecycle()" && recipe.labelSmoothing == 0 && recipe.batch == 5 &&
             recipe.epochs == 3,
         "the train statement's settings");
  expect(has(printRecipe(recipe), "sgd(lr=0.05"), "the train statement");
}

/// One step without a Trainer.
void stepByHand(const Graph &model, const Dataset &data) {
  CountingDevice device;
  CompiledStep compiled = compileStep(device, model, StepKind::Train, {device.target});
  LoadedStep step(device, compiled.plan.module, {1, nullptr, std::move(compiled.executable)});
  initializeTensors(step, 3);
  ResidentSamples samples(device, data.train);
  DataPass pass{.order = {0, 1, 2, 3, 4}, .settings = {0}, .batch = 5};
  std::vector<float> before = step.read("loss.weight");
  step.beginPass(samples, pass);
  step.run();
  expect(device.launches == std::ssize(step.module().kernels), "a launch for each kernel");
  expect(step.read("loss").at(4) > 0, "a loss for each sample");
  expect(step.read("loss.weight") == before, "no change at a rate of 0");
}

void run(const std::string &released, const std::string &dataPath) {
  Graph model = parseModel(readSource(released + "/names.cnn"), {{{"warmup", "4"}}, 5});
  RuleSet rules = parseRules(std::nullopt, {readSource(released + "/names.rules")}, model.library);
  requireSoundRewrites(rules);
  expect(applyRules(model, rules).fired.size() == 2, "both rules to fire");
  checkRecipe(model.recipe);
  compileAndPrint(model);

  Dataset data = loadDataset(dataPath, dataRequest(model));
  expect(data.train.count == 12 && data.test.labels.size() == 6, "12 and 6 samples");
  std::unique_ptr<Device> device = openCpuDevice();
  Trainer trainer(*device, model, data, {.fuse = FuseLevel::All, .seed = 3});
  while (!trainer.finished())
    expect(trainer.trainEpoch().complete, "whole epochs");
  Evaluation test = trainer.evaluate();
  expect(std::abs(test.loss - 1.2858) < 1e-3 && test.accuracy == 0.5, "the released test figures");
  TemporaryFolder folder;
  writeSafetensors(folder / "weights", trainer.weights());
  expectNear(readSafetensors(folder / "weights"),
             readSafetensors(released + "/names-with-rules.safetensors"));
  stepByHand(model, data);

  for (const Mismatch &mismatch : {compareStep(*device, model, StepKind::Train, {device->target}),
                                   checkGradients(model, StepKind::Gradients, {.groups = 2})})
    expect(!mismatch, "no mismatch, not " + mismatch.value_or(""));

  // A program may set a recipe's fields.
  model.recipe.optimizer = {"adam",
                            {{"beta1", 0.9}, {"beta2", 0.999}, {"eps", 1e-8}, {"weight_decay", 0}}};
  model.recipe.schedule.clear();
  model.recipe.lr = 0.125;
  Trainer adam(*device, model, data, {.steps = 1, .evaluates = false});
  float start = adam.weights().tensors.at("loss.bias").values[0];
  adam.trainEpoch();
  expect(std::abs(std::abs(adam.weights().tensors.at("loss.bias").values[0] - start) - 0.125) <
             1e-4,
         "Adam's first step to be as long as its rate");
}

} // namespace

int main(int argc, char **argv) try {
  if (argc != 3)
    return 2;
  run(argv[1], argv[2]);
} catch (const std::exception &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
