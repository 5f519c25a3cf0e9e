// Each kernel is a phase: a function of the grid that it runs in. This is an ordinary launch.
struct OwnGrid {
  int block, thread;
};

FUSEC_INLINE void await_previous_kernel(OwnGrid &) { await_previous_kernel(); }

FUSEC_INLINE void leave_mailboxes(OwnGrid &) {}
FUSEC_INLINE void close_mailbox(OwnGrid &, float *) {}

#ifndef FUSEC_HOST_RUN

// The grid of a cooperative launch that runs the phases in turn. Its barrier has two halves, so that
// a phase's prologue hides the latency. The last thread serves it: prologues load with the first.
template <int BLOCKS, int THREADS> struct SharedGrid {
  unsigned *arrivals; // Of blocks at the ends of phases. It is 0 at the launch, and may wrap around.
  unsigned goal = 0;  // Its value once the previous phase is over.
  bool waited = true;
  int block, thread;
};

// Whether a block lacks what it left on chip so many steps ago, and has to read global memory.
FUSEC_INLINE bool starts_cold(OwnGrid &, int, int) { return true; }
template <int BLOCKS, int THREADS> FUSEC_INLINE bool starts_cold(SharedGrid<BLOCKS, THREADS> &, int slot, int ago) {
  return ago > 0 && slot < ago;
}

// Returns this block's copy of the feed. The barrier empties the L1 cache, but not shared memory.
template <typename Feed> FUSEC_INLINE const Feed *keep_on_chip(const Feed *feed, int offset) {
  Feed *copy = (Feed *)(shared_memory() + offset);
  if (thread_index() == 0) *copy = *feed;
  block_barrier();
  return copy;
}

// Returns whether this block is among the phase's. The compiler cannot tell that the indices never
// change, or it would keep every phase's addresses in registers throughout.
template <int BLOCKS, int THREADS> FUSEC_INLINE bool begin_phase(SharedGrid<BLOCKS, THREADS> &grid, int blocks) {
  asm volatile("mov.u32 %0, %%ctaid.x;\nmov.u32 %1, %%tid.x;" : "=r"(grid.block), "=r"(grid.thread));
  __builtin_assume(grid.block >= 0 && grid.block < BLOCKS);
  __builtin_assume(grid.thread >= 0 && grid.thread < THREADS);
  return grid.block < blocks;
}

template <int BLOCKS, int THREADS> FUSEC_INLINE void await_previous_kernel(SharedGrid<BLOCKS, THREADS> &grid) {
  if (grid.thread == THREADS - 1) {
    unsigned seen;
    do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(grid.arrivals) : "memory");
    while ((int)(seen - grid.goal) < 0);
  }
  block_barrier();
  grid.waited = true;
}

// A block that arrived without having waited would be counted for the phase before.
template <int BLOCKS, int THREADS> FUSEC_INLINE void end_phase(SharedGrid<BLOCKS, THREADS> &grid) {
  if (!grid.waited) await_previous_kernel(grid);
  block_barrier();
  if (grid.thread == THREADS - 1)
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(grid.arrivals) : "memory");
  grid.goal += BLOCKS;
  grid.waited = false;
}

// Once all threads have left a mailbox and it is closed, its memory may hold something else.
template <int BLOCKS, int THREADS> FUSEC_INLINE void leave_mailboxes(SharedGrid<BLOCKS, THREADS> &) { block_barrier(); }
template <int BLOCKS, int THREADS> FUSEC_INLINE void close_mailbox(SharedGrid<BLOCKS, THREADS> &grid, float *mailbox) {
  if (grid.thread == 0) asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(mailbox)) : "memory");
}

#endif // FUSEC_HOST_RUN
