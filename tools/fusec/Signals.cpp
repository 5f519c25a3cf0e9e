#include "tools/fusec/Signals.h"

#include <atomic>
#include <csignal>

namespace fusec {

static std::atomic<int> lastSignal = 0;

int caughtSignal() { return lastSignal; }

void catchStopSignals() {
  struct sigaction action = {};
  action.sa_handler = [](int signal) { lastSignal = signal; };
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  if (struct sigaction now = {}; sigaction(SIGHUP, nullptr, &now) == 0 && now.sa_handler != SIG_IGN)
    sigaction(SIGHUP, &action, nullptr); // Unless it runs under nohup.
}

} // namespace fusec
