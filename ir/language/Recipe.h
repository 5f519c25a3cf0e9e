// The `train` statements.
#pragma once

#include "ir/language/Library.h"

namespace fusec {

/// Changes the settings that the statement names, or adds its group. `library` may be null.
void amendRecipe(Recipe &recipe, const ModelStatement &train, const Constants &constants,
                 const std::shared_ptr<const Library> &library);
/// Of one statement that needs no definitions of its own.
Recipe readRecipe(const ModelStatement &train, const Constants &constants);
/// Whether it is `train "pattern", ...`, or a `share` statement.
bool isGroup(const ModelStatement &train);

/// The statements that read back as this recipe.
std::string printRecipe(const Recipe &recipe);
std::string printOptimizer(const OptimizerCall &call);
/// The settings that change how gradients become weights, each after ", "; "" without any.
std::string printTreatment(const Recipe &recipe);
std::string printGroup(const ParameterGroup &group);

OptimizerCall optimizerOf(const Recipe &recipe);
/// An expression for the factor on the learning rate.
std::string scheduleOf(const Recipe &recipe);
/// Throws an Error if the optimizer has no such setting, or refuses the value.
void setOptimizerSetting(Recipe &recipe, const std::string &name, double value);
/// Whether it is the library's sgd, adam or adamw; and none, cosine() or onecycle().
bool hasUsualOptimizer(const Recipe &recipe);
bool hasUsualSchedule(const Recipe &recipe);

/// The model's own definition of that name and kind, or else the library's, or null.
const Definition *findOfKind(const Library *library, const std::string &name,
                             const std::string &kind);
/// How many arguments of an optimizer, and of a schedule, come before its settings.
constexpr size_t optimizerOperands = 3, scheduleOperands = 2;
/// The signature without those arguments.
Definition settingsOf(const Definition &definition);

/// Whether a pattern, in which * stands for any text, is the name or its start up to a dot.
bool namesTensor(std::string_view pattern, std::string_view name);
/// The first group that names a tensor, or null.
const ParameterGroup *groupOf(const Recipe &recipe, const std::string &name);
bool isFrozen(const Recipe &recipe, const std::string &name);
/// Refuses a pattern that adds none of an expanded model's tensors to its group.
void checkGroups(const Graph &expanded);

} // namespace fusec
