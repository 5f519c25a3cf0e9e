#include "runtime/train/ChosenTuning.h"

#include "runtime/files/Files.h"

namespace fusec {

ChosenTuning chooseTuning(Device &device, const Graph &model, PlanOptions options,
                          const TuningRequest &request, const Observer &observer) {
  if (request.byHand) {
    options.tuning = *request.byHand;
    checkTuning(model, options);
    return {options.tuning, "by hand"};
  }
  if (!request.usesStored && !request.searches)
    return {};
  StoredTuning stored(device, model, options);
  try {
    if (std::optional<Tuning> tuning = request.usesStored ? stored.load() : std::nullopt)
      return {*tuning, "stored", stored.path};
  } catch (const Error &error) {
    observer.note(formatted("the stored tuning is not used{}: {}",
                            request.searches ? "" : " (--tune replaces it)", causeOf(error)));
  }
  if (!request.searches)
    return {};

  auto progress = [&](double spent) { observer.progress("tuning", spent, ""); };
  progress(0);
  TuningResult result = tune(device, model, options, request.seconds, progress);
  ChosenTuning chosen{result.tuning, "searched", "", std::move(result)};
  try {
    stored.store(chosen.tuning);
    chosen.path = stored.path;
  } catch (const Error &error) {
    observer.note("the tuning is used, but not stored: " + causeOf(error));
  }
  return chosen;
}

} // namespace fusec
