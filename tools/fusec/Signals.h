// Ctrl-C and its kin, for the commands that have work to save.
#pragma once

namespace fusec {

/// From here on, the first SIGINT, SIGTERM or SIGHUP is only noted, and a second one of that kind
/// ends the process.
void catchStopSignals();
/// The one that was noted, or 0.
int caughtSignal();

} // namespace fusec
