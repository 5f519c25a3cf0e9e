#include "ir/language/Recipe.h"

#include "ir/language/Evaluator.h"
#include "ir/language/Model.h"

#include <llvm/ADT/StringExtras.h>

#include <cmath>

namespace fusec {
namespace {

// In the order of the enums in Recipe. The defaults are PyTorch's.
const char *const optimizers[] = {
    "sgd(lr=1e-3, momentum=0, weight_decay=0, nesterov=false)",
    "adam(lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0)",
    "adamw(lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01)"};
const char *const schedules[] = {"constant()", "cosine()", "onecycle()"};

Definition signature(const char *text) {
  Parser parser(makeSource("train", text));
  return parseSignature(parser);
}

/// Which of the signatures a setting calls.
size_t choose(const Syntax &setting, llvm::ArrayRef<const char *> choices, const char *what) {
  std::vector<std::string> names;
  for (const char *choice : choices)
    names.push_back(signature(choice).name);
  size_t index = llvm::find(names, setting.name) - names.begin();
  if (index == names.size())
    failAt(setting.location, "unknown {} '{}' (there are {}){}", what,
           setting.name.empty() ? printSyntax(setting) : setting.name, llvm::join(names, ", "),
           suggestion(llvm::StringRef(setting.name).lower(), names));
  return index;
}

class RecipeReader {
public:
  explicit RecipeReader(const Constants &constants) : scope(constants.begin(), constants.end()) {}

  Recipe read(const Syntax &train) {
    for (const Syntax &arg : train.args)
      if (arg.keyword.empty())
        failAt(arg.location, "a setting of 'train' is written name=value");
    auto given = bindArguments(
        signature("train(optimizer, batch, epochs, schedule, label_smoothing)"), train);
    if (given[0])
      readOptimizer(*given[0]);
    if (given[1])
      recipe.batch = count(*given[1], "batch");
    if (given[2])
      recipe.epochs = count(*given[2], "epochs");
    if (given[3]) {
      size_t index = choose(*given[3], schedules, "schedule");
      bindArguments(signature(schedules[index]), *given[3]);
      recipe.schedule = static_cast<Recipe::Schedule>(index);
    }
    if (given[4]) {
      recipe.labelSmoothing = number(*given[4]);
      if (recipe.labelSmoothing < 0 || recipe.labelSmoothing > 1)
        failAt(given[4]->location, "'label_smoothing' must be from 0 to 1");
    }
    return recipe;
  }

private:
  double number(const Syntax &syntax) const {
    Graph scratch;
    GraphBuilder builder(scratch);
    return Evaluator(builder, *Library::builtIn()).number(syntax, scope);
  }

  int64_t count(const Syntax &syntax, const char *name) const {
    double value = number(syntax);
    if (value < 1 || value > maxTensorElements || value != std::floor(value))
      failAt(syntax.location, "'{}' must be a whole number from 1 to {}, not {}", name,
             maxTensorElements, value);
    return static_cast<int64_t>(value);
  }

  void readOptimizer(const Syntax &call) {
    size_t index = choose(call, optimizers, "optimizer");
    recipe.optimizer = static_cast<Recipe::Optimizer>(index);
    Definition definition = signature(optimizers[index]);
    std::vector<const Syntax *> given = bindArguments(definition, call);
    double nesterov = 0;
    const std::map<std::string, double *> fields = {{"lr", &recipe.lr},
                                                    {"momentum", &recipe.momentum},
                                                    {"beta1", &recipe.beta1},
                                                    {"beta2", &recipe.beta2},
                                                    {"eps", &recipe.eps},
                                                    {"nesterov", &nesterov},
                                                    {"weight_decay", &recipe.weightDecay}};
    for (size_t i = 0; i < given.size(); ++i) {
      const auto &[name, fallback] = definition.arguments[i];
      const Syntax &syntax = given[i] ? *given[i] : *fallback;
      double value = *fields.at(name) = number(syntax);
      if (value < 0)
        failAt(syntax.location, "'{}' cannot be negative", name);
      if (name.starts_with("beta") && value >= 1)
        failAt(syntax.location, "'{}' must be below 1", name);
    }
    recipe.nesterov = nesterov != 0;
    if (recipe.nesterov && recipe.momentum == 0)
      failAt(call.location, "'nesterov' needs a momentum above 0");
  }

  Scope scope;
  Recipe recipe;
};

} // namespace

Recipe readRecipe(const ModelStatement &train, const Constants &constants) {
  return RecipeReader(constants).read(train.value);
}

std::string printRecipe(const Recipe &recipe) {
  std::string settings =
      recipe.optimizer == Recipe::Optimizer::Sgd
          ? formatted("momentum={}, nesterov={}", recipe.momentum, recipe.nesterov)
          : formatted("beta1={}, beta2={}, eps={}", recipe.beta1, recipe.beta2, recipe.eps);
  std::string text =
      formatted("train optimizer={}(lr={}, {}, weight_decay={}), batch={}, epochs={}",
                signature(optimizers[static_cast<int>(recipe.optimizer)]).name, recipe.lr, settings,
                recipe.weightDecay, recipe.batch, recipe.epochs);
  if (recipe.schedule != Recipe::Schedule::Constant)
    text += formatted(", schedule={}", schedules[static_cast<int>(recipe.schedule)]);
  if (recipe.labelSmoothing != 0)
    text += formatted(", label_smoothing={}", recipe.labelSmoothing);
  return text;
}

} // namespace fusec
