// Lets values whose lifetimes do not overlap share memory.
#pragma once

#include <cstdint>
#include <vector>

namespace fusec::planning {

struct Tenancy {
  int64_t size;
  int first, last; ///< Both included.
  int64_t *offset; ///< Receives its place.
};

/// Returns the size of the whole.
int64_t packTenancies(std::vector<Tenancy> tenancies, int64_t alignment);

} // namespace fusec::planning
