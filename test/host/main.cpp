// fusec, with more devices: they run the emitted CUDA on the host, or check the CPU's code.
#include "test/host/HostDevice.h"
#include "tools/fusec/Command.h"

int main(int argc, char **argv) {
  using namespace fusec;
  auto kind = [](const char *name, HostRunOptions options) {
    return DeviceKind{name, [options](int arch) {
                        return openHostDevice(Target::typicalCuda(arch == 0 ? 90 : arch), options);
                      }};
  };
  return runCommandLine(argc, argv,
                        {kind("host", {}),
                         kind("host-reverse", {.reverse = true}),
                         kind("host-unchecked", {.checked = false}),
                         {"cpu-guarded", [](int) { return openGuardedCpuDevice(); }}});
}
