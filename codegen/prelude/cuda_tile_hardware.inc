#ifndef FUSEC_HOST_RUN

// Through a shuffle, so that ptxas knows it to be uniform. Otherwise it serializes wgmma.
FUSEC_INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

FUSEC_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Buffers are arrays of words, and a word may hold two halves.
FUSEC_INLINE float unpack_half(float word, int half) {
#ifdef FUSEC_F16
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(__float_as_uint(word) >> half * 16)));
  return value;
#else
  return __uint_as_float(half ? __float_as_uint(word) & 0xffff0000u : __float_as_uint(word) << 16);
#endif
}

FUSEC_INLINE float round_half(float x) {
  const float word = __uint_as_float(pack_halves(0.0f, x));
#ifdef FUSEC_F16
  return unpack_half(word, 1);
#else
  return word;
#endif
}

FUSEC_INLINE void store_half(float *word, int half, float value) { ((unsigned short *)word)[half] = pack_halves(value, 0.0f); }

// Rounds N (2, 4 or 8) values to halves, and stores them at an aligned address.
template <int N> FUSEC_INLINE void store_halves(float *to, const float *from) {
  float words[N / 2];
#pragma unroll
  for (int i = 0; i < N / 2; i++) words[i] = __uint_as_float(pack_halves(from[2 * i], from[2 * i + 1]));
  if constexpr (N == 2) *to = words[0];
  else store_vector<N / 2>(to, words);
}

// Loads N (1, 2 or 4) aligned words, or zeros. With no branch, a thread's loads are in flight together.
#define FUSEC_LOAD_WORDS(kind) \
  _Pragma("unroll") for (int i = 0; i < N; i++) to[i] = 0.0f; \
  if constexpr (N == 1) \
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p " kind ".f32 %0, [%1];\n}" : "+f"(to[0]) : "l"(from), "r"((int)wanted)); \
  else if constexpr (N == 2) \
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\n@p " kind ".v2.f32 {%0,%1}, [%2];\n}" \
                 : "+f"(to[0]), "+f"(to[1]) : "l"(from), "r"((int)wanted)); \
  else \
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n@p " kind ".v4.f32 {%0,%1,%2,%3}, [%4];\n}" \
                 : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3]) : "l"(from), "r"((int)wanted));
template <int N> FUSEC_INLINE void load_words(float *to, const float *from, bool wanted) { FUSEC_LOAD_WORDS("ld.global") }
// Of a buffer that the kernel does not write, so that they may overtake its stores.
template <int N> FUSEC_INLINE void load_constant_words(float *to, const float *from, bool wanted) { FUSEC_LOAD_WORDS("ld.global.nc") }

// A barrier is two words of shared memory. Each time `count` arrivals are in, its phase changes.
FUSEC_INLINE void open_barrier(float *barrier, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Waits for the end of the phase with this parity. The one before the first counts as over.
FUSEC_INLINE void await_barrier(float *barrier, int parity) {
  asm volatile("{\n.reg .pred p;\nagain:\n"
#if __CUDA_ARCH__ >= 900
               "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
#else
               "mbarrier.test_wait.parity.shared.b64 p, [%0], %1;\n"
#endif
               "@!p bra again;\n}" ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Each thread arrives for itself. One for the warp is no faster, and compute-sanitizer reports a race.
FUSEC_INLINE void arrive_at_barrier(float *barrier) {
  asm volatile("{\n.reg .b64 state;\nmbarrier.arrive.shared.b64 state, [%0];\n}" ::"r"(shared_address(barrier)) : "memory");
}

// Between a thread's loads from shared memory and a bulk copy that overwrites what they have read.
FUSEC_INLINE void finish_reading() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Starts copying four aligned words to shared memory, or zeros in their place.
FUSEC_INLINE void copy_or_clear(float *to, const float *from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}

// The thread arrives once its copies have.
FUSEC_INLINE void arrive_after_copies(float *barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Has the copy engine bring N aligned words. The barrier's phase lasts until they are there.
template <int N> FUSEC_INLINE void copy_to_slot(float *to, const float *from, float *barrier) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "n"(4 * N) : "memory");
  copy_bulk<N>(to, from, barrier);
}

// Four warps give up registers, or take them, until each thread has N.
template <int N> FUSEC_INLINE void set_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (N < 168) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
  else asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
#endif
}

// Each lane names a row of one of four 8x8 matrices of halves, and gets two neighbours of each: in
// row lane / 4, or if TRANSPOSED in that column.
template <int TRANSPOSED> FUSEC_INLINE void load_matrices(unsigned *to, const float *row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
}

// Loads N (2 or 4) registers from an aligned address.
template <int N> FUSEC_INLINE void load_vector(float *to, const float *from) {
  if constexpr (N == 4) {
    const float4 quad = *(const float4 *)from;
    to[0] = quad.x, to[1] = quad.y, to[2] = quad.z, to[3] = quad.w;
  } else {
    const float2 pair = *(const float2 *)from;
    to[0] = pair.x, to[1] = pair.y;
  }
}

// Keeps the compiler from moving the use of N sums across this place.
template <int N> FUSEC_INLINE void pin_sums(float *sums) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// wgmma sees neither what threads have copied nor what they have put into its sums, until this is called.
template <int N> FUSEC_INLINE void begin_products(float *sums) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  pin_sums<N>(sums);
  asm volatile("fence.proxy.async.shared::cta;\nwgmma.fence.sync.aligned;" ::: "memory");
#endif
}

template <int N> FUSEC_INLINE void await_products(float *sums) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin_sums<N>(sums);
#else
  finish_reading();
#endif
}

// Four warps start sums (64 x 8 COLUMNS) += a (64x16) * b. Each COLUMNS has its list of registers.
template <int COLUMNS, int TRANSPOSED>
FUSEC_INLINE void start_wgmma(float *sums, unsigned long long a, unsigned long long b);

#endif
