// The `train` statement.
#pragma once

#include "ir/language/Library.h"

namespace fusec {

Recipe readRecipe(const ModelStatement &train, const Constants &constants);
/// The statement that reads back as this recipe.
std::string printRecipe(const Recipe &recipe);

} // namespace fusec
