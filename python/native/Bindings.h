// fusec._core: the compiler and the runtime, as the Python package uses them. Its interface is in
// python/fusec/_core.pyi.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

namespace fusec::python {

namespace nb = nanobind;

/// For calls that take long and touch no Python object.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bindModels(nb::module_ &module);
void bindData(nb::module_ &module);
void bindTraining(nb::module_ &module);
void bindSweeps(nb::module_ &module);
void bindOperators(nb::module_ &module);

} // namespace fusec::python
