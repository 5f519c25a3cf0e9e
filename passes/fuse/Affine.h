// A formula on maps as a sum of whole maps, each times a factor that is the same for all pixels.
#pragma once

#include "passes/fuse/Rewriting.h"

namespace fusec::planning {

struct Affine {
  std::map<std::string, Expr> factors; ///< By the map's name.
  Expr constant = real(0);
};

/// `e` is in terms of the axes of the map `about`, whose pixels are all but the batch and
/// `channel`. It looks into tables per sample, and into other maps as far as they follow from
/// `about` and one more.
std::optional<Affine> asAffine(const Expr &e, const Stage &about, const std::string &channel,
                               const Dataflow &dataflow);

/// The formula that a load stands for, or `e` itself if there is none.
Expr opened(const Expr &e, const Dataflow &dataflow);

} // namespace fusec::planning
