#include "test/host/Fiber.h"

#include <algorithm>

namespace fusec::host {

#ifdef __x86_64__

// swapcontext makes a system call for the signal mask, and a shuffle takes 32 switches.
extern "C" void fusecSwitchStack(void **save, void *next);
asm(R"(
  .pushsection .text
  .globl fusecSwitchStack
  .hidden fusecSwitchStack
fusecSwitchStack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

void Fiber::reset(std::span<char> stack, void (*entry)()) {
  // Six saved registers, where to return to, and the return address that `entry` expects.
  void **frame = reinterpret_cast<void **>(stack.data() + stack.size()) - 8;
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void *>(entry);
  stackPointer = frame;
}

void Fiber::switchTo(Fiber &next) { fusecSwitchStack(&stackPointer, next.stackPointer); }

#else

void Fiber::reset(std::span<char> stack, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack.data();
  context.uc_stack.ss_size = stack.size();
  makecontext(&context, entry, 0);
}

void Fiber::switchTo(Fiber &next) { swapcontext(&context, &next.context); }

#endif

} // namespace fusec::host
