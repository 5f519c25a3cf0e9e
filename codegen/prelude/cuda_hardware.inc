// Everything that is specific to the hardware goes through these helpers. The tests define
// FUSEC_HOST_RUN, supply their own, and run the rest of this file on the host.
#ifndef FUSEC_HOST_RUN
#define FUSEC_INLINE __device__ __forceinline__
#define FUSEC_KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks)
#define FUSEC_CLUSTER(blocks) __cluster_dims__(blocks, 1, 1)
#define infinity __int_as_float(0x7f800000)

FUSEC_INLINE int thread_index() { return threadIdx.x; }
FUSEC_INLINE int block_index() { return blockIdx.x; }

FUSEC_INLINE int model_index() { return blockIdx.y; }

FUSEC_INLINE int cycle_count() { return clock(); }

FUSEC_INLINE void block_barrier() { __syncthreads(); }

FUSEC_INLINE float lane_value(float value, int lane) { return __shfl_sync(~0u, value, lane); }

FUSEC_INLINE float lane_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// The lanes of the warp that hold this value, as a mask.
FUSEC_INLINE unsigned lanes_alike(int value) { return __match_any_sync(~0u, value); }
FUSEC_INLINE int count_bits(unsigned mask) { return __popc(mask); }

// For integers that several threads count in. A fence orders other accesses around these.
FUSEC_INLINE int add_to_word(int *word, int step) { return atomicAdd(word, step); }
FUSEC_INLINE int read_word(const int *word) { return *(const volatile int *)word; }
FUSEC_INLINE void memory_fence() { __threadfence(); }

FUSEC_INLINE float fast_exp(float x) { return __expf(x); }

FUSEC_INLINE float exact_mul(float a, float b) { return __fmul_rn(a, b); }

FUSEC_INLINE float exact_div(float a, float b) { return __fdiv_rn(a, b); }

FUSEC_INLINE float exact_mod(float a, float b) {
  const float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

FUSEC_INLINE float exact_sqrt(float x) { return __fsqrt_rn(x); }

FUSEC_INLINE void prefetch(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

FUSEC_INLINE float *shared_memory() {
  extern __shared__ __align__(256) float memory[]; // A swizzle goes by addresses.
  return memory;
}

FUSEC_INLINE unsigned shared_address(const void *pointer) {
  return (unsigned)__cvta_generic_to_shared(pointer);
}

// Guarded loads that the compiler cannot put into branches, at whose ends it would wait for them.
FUSEC_INLINE float load_if(bool wanted, const float *address) {
  float value = 0.0f;
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p ld.global.f32 %0, [%1];\n}" : "+f"(value) : "l"(address), "r"((int)wanted));
  return value;
}

FUSEC_INLINE float load_shared_if(bool wanted, const float *address) {
  float value = 0.0f;
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p ld.shared.f32 %0, [%1];\n}" : "+f"(value) : "r"(shared_address(address)), "r"((int)wanted));
  return value;
}

FUSEC_INLINE float max_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// Stores N (2 or 4) registers at an aligned address.
template <int N> FUSEC_INLINE void store_vector(float *to, const float *from) {
  if constexpr (N == 4) *(float4 *)to = make_float4(from[0], from[1], from[2], from[3]);
  else *(float2 *)to = make_float2(from[0], from[1]);
}

// Starts copying N (1, 2 or 4) aligned floats from global to shared memory. They have arrived once
// await_copies<K>() returns, unless they are among this thread's last K committed groups.
template <int N> FUSEC_INLINE void copy_async(float *to, const float *from) {
#if __CUDA_ARCH__ >= 800
  if constexpr (N == 4)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(4 * N) : "memory");
#else
  for (int i = 0; i < N; i++) to[i] = from[i];
#endif
}

FUSEC_INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int K> FUSEC_INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(K) : "memory");
#endif
}

#if __CUDA_ARCH__ >= 800 || !defined(__CUDA_ARCH__)

// One warp: sums (16x8) += a (16x8) * b (8x8), in the fragment layouts of PTX's mma.m16n8k8.
// The operands go in as f32 bits, to save a cvt for each. PTX does not define what becomes of the
// low 13; tensor cores ignore them, which cuts the operands to TF32's 10 bits of mantissa.
FUSEC_INLINE void mma_tf32(float *sums, const float *a, const float *b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

#endif

#if __CUDA_ARCH__ >= 900 || !defined(__CUDA_ARCH__) // nvcc also parses kernels for the host.

// Waits until the kernel before this one has finished, and lets the next one start its prologue.
FUSEC_INLINE void await_previous_kernel() {
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
}

// A mailbox is two floats of shared memory: a barrier that opens when N floats have been sent to it.
// All threads open it; cluster_arrive() and cluster_wait() then make it safe to send to.
template <int N> FUSEC_INLINE void open_mailbox(float *mailbox) {
  if (threadIdx.x == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(mailbox)) : "memory");
  __syncwarp(); // The hardware initialises it on behalf of the whole warp.
  if (threadIdx.x == 0)
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
                 "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(mailbox)), "n"(4 * N) : "memory");
}

FUSEC_INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
FUSEC_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores to the same place in the shared memory of the cluster's block `rank`, and tells its mailbox.
FUSEC_INLINE void cluster_send(float *to, float *mailbox, int rank, float value) {
  asm volatile("{\n.reg .b32 to, box;\n"
               "mapa.shared::cluster.u32 to, %0, %2;\nmapa.shared::cluster.u32 box, %1, %2;\n"
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0 // It has no st.async.
               "st.shared::cluster.b32 [to], %3;\nfence.acq_rel.cluster;\n"
               "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [box], 4;\n}"
#else
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [box];\n}"
#endif
               ::"r"(shared_address(to)), "r"(shared_address(mailbox)), "r"(rank), "r"(__float_as_uint(value)) : "memory");
}

// The copy engine sees neither a new mailbox nor what threads have written, until this is called.
// One fence for both kinds of memory would wait for the whole GPU.
FUSEC_INLINE void begin_bulk_copies() {
  asm volatile("fence.proxy.async.shared::cta;\nfence.proxy.async.global;" ::: "memory");
}

// Has it send N elements from global memory to this block's mailbox. All is aligned to 16 bytes.
template <int N, typename T> FUSEC_INLINE void copy_bulk(T *to, const T *from, void *mailbox) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208 // For the older form, sm_120 calls the driver.
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
#else
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
#endif
               ::"r"(shared_address(to)), "l"(from), "n"(N * (int)sizeof(T)), "r"(shared_address(mailbox)) : "memory");
}

// Other blocks send to it, so it is acquired for the cluster. From CUDA 12.8, that can be limited to
// shared memory, and then leaves the L1 cache alone.
FUSEC_INLINE void await_mailbox(float *mailbox) {
  unsigned open;
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  do
    asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%1], 0;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(open) : "r"(shared_address(mailbox)) : "memory");
  while (!open);
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  do
    asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;\nselp.u32 %0, 1, 0, p;\n}"
                 : "=r"(open) : "r"(shared_address(mailbox)) : "memory");
  while (!open);
#endif
}

#endif

#endif // FUSEC_HOST_RUN
