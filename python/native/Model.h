// What training and sweeping take from Python alike.
#pragma once

#include "python/native/Bindings.h"
#include "runtime/files/Safetensors.h"
#include "runtime/train/LoadModel.h"

namespace fusec::python {

using Words = std::map<std::string, std::string>;
template <typename... Traits>
using HostArray = nb::ndarray<Traits..., nb::ro, nb::c_contig, nb::device::cpu>;
using Weights = std::map<std::string, HostArray<float>>;

SavedTensors toSaved(const Weights &weights);

/// Without `text`, the model is read from `path`.
ModelRequest modelRequest(const std::string &path, const std::optional<std::string> &text,
                          Words constants, std::optional<int64_t> batch, std::optional<int> mode,
                          const std::vector<std::string> &rulePaths);

} // namespace fusec::python
