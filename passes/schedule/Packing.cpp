#include "passes/schedule/Packing.h"

#include "ir/support/Index.h"

#include <algorithm>

namespace fusec::planning {

int64_t packTenancies(std::vector<Tenancy> tenancies, int64_t alignment) {
  std::ranges::stable_sort(tenancies, std::greater(), &Tenancy::size);
  std::vector<const Tenancy *> placed; // By offset.
  int64_t end = 0;
  for (const Tenancy &tenancy : tenancies) {
    int64_t offset = 0;
    for (const Tenancy *other : placed)
      if (other->first <= tenancy.last && tenancy.first <= other->last &&
          *other->offset < offset + tenancy.size)
        offset = std::max(offset, roundUp(*other->offset + other->size, alignment));
    *tenancy.offset = offset;
    end = std::max(end, roundUp(offset + tenancy.size, alignment));
    placed.insert(std::ranges::upper_bound(placed, offset, {}, [](auto *t) { return *t->offset; }),
                  &tenancy);
  }
  return end;
}

} // namespace fusec::planning
