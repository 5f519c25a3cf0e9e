// Finds NVIDIA's libraries: in a toolkit, in pip wheels, or where $FUSEC_CUDA_PATH says.
#pragma once

#include "runtime/device/SharedLibrary.h"

#include <functional>

namespace fusec {

/// Opens the newest lib<stem>.so.<major> that the driver, if there is one, is new enough for.
/// The library stays loaded.
/// One for which `check` throws an Error is passed over.
SharedLibrary openCudaLibrary(const std::string &stem,
                              const std::function<void(const SharedLibrary &)> &check = {});

} // namespace fusec
