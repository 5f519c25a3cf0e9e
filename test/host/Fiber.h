// Coroutines with stacks of their own.
#pragma once

#include <span>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace fusec::host {

class Fiber {
public:
  /// The next switch to this fiber calls `entry`, which must not return.
  void reset(std::span<char> stack, void (*entry)());
  /// Suspends the caller as this fiber.
  void switchTo(Fiber &next);

private:
#ifdef __x86_64__
  void *stackPointer = nullptr;
#else
  ucontext_t context{};
#endif
};

} // namespace fusec::host
