#ifndef FUSEC_HOST_RUN

// Through a shuffle, so that ptxas knows it to be uniform. Otherwise it serializes wgmma.
FUSEC_INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

FUSEC_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Loads N aligned elements (1, 2 or 4 registers), or zeros. With no branch, a thread's loads are in flight together.
#define FUSEC_LOAD_IF(kind) \
  constexpr int words = N * sizeof(T) / 4; \
  unsigned r[4] = {}; \
  if constexpr (words == 1) \
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p " kind ".b32 %0, [%1];\n}" : "+r"(r[0]) : "l"(from), "r"((int)wanted)); \
  else if constexpr (words == 2) \
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\n@p " kind ".v2.b32 {%0,%1}, [%2];\n}" \
                 : "+r"(r[0]), "+r"(r[1]) : "l"(from), "r"((int)wanted)); \
  else \
    asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n@p " kind ".v4.b32 {%0,%1,%2,%3}, [%4];\n}" \
                 : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3]) : "l"(from), "r"((int)wanted)); \
  _Pragma("unroll") for (int i = 0; i < words; i++) \
    if constexpr (sizeof(T) == 4) to[i] = __uint_as_float(r[i]); else to[i].bits = r[i];
template <int N, typename R, typename T> FUSEC_INLINE void load_vector_if(R *to, const T *from, bool wanted) { FUSEC_LOAD_IF("ld.global") }
// Of a buffer that the kernel does not write, so that they may overtake its stores.
template <int N, typename R, typename T> FUSEC_INLINE void load_constant_if(R *to, const T *from, bool wanted) { FUSEC_LOAD_IF("ld.global.nc") }
// The same for what is not read again soon, and so leaves the cache first.
template <int N, typename R, typename T> FUSEC_INLINE void load_last_vector_if(R *to, const T *from, bool wanted) { FUSEC_LOAD_IF("ld.global.cs") }
template <int N, typename R, typename T> FUSEC_INLINE void load_last_constant_if(R *to, const T *from, bool wanted) { FUSEC_LOAD_IF("ld.global.cs.nc") }

// The two bytes with a vector's signs, or zeros.
FUSEC_INLINE void load_signs_if(float *to, const void *signs, int vector, bool wanted) {
  unsigned bits = 0;
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p ld.global.u16 %0, [%1];\n}" : "+r"(bits) : "l"((const short *)signs + vector), "r"((int)wanted));
  *to = __uint_as_float(bits);
}

template <int N> FUSEC_INLINE void store_bytes(void *to, int first, unsigned bits) {
  if constexpr (N == 1) ((char *)to)[first] = bits;
  else *(short *)((char *)to + first) = bits;
}

// A barrier is in shared memory. Each time `count` arrivals are in, its phase changes.
FUSEC_INLINE void open_barrier(long long *barrier, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Waits for the end of the phase with this parity. The one before the first counts as over.
FUSEC_INLINE void await_barrier(long long *barrier, int parity) {
  asm volatile("{\n.reg .pred p;\nagain:\n"
#if __CUDA_ARCH__ >= 900
               "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
#else
               "mbarrier.test_wait.parity.shared.b64 p, [%0], %1;\n"
#endif
               "@!p bra again;\n}" ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Each thread arrives for itself. One for the warp is no faster, and compute-sanitizer reports a race.
FUSEC_INLINE void arrive_at_barrier(long long *barrier) {
  asm volatile("{\n.reg .b64 state;\nmbarrier.arrive.shared.b64 state, [%0];\n}" ::"r"(shared_address(barrier)) : "memory");
}

// Between a thread's loads from shared memory and a bulk copy that overwrites what they have read.
FUSEC_INLINE void finish_reading() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Starts copying 16 aligned bytes to shared memory, or zeros in their place.
template <typename T> FUSEC_INLINE void copy_or_clear(T *to, const T *from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}

// The same with zeros for all but the first `count` elements.
template <typename T> FUSEC_INLINE void copy_first_or_clear(T *to, const T *from, bool wanted, int count) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(wanted ? max(min(count * (int)sizeof(T), 16), 0) : 0) : "memory");
}

// The same for one float, in a slot of any type, and its load.
FUSEC_INLINE void copy_float_or_clear(void *to, const float *from, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(wanted ? 4 : 0) : "memory");
}
FUSEC_INLINE void load_float_from_slot(float *to, const void *from) { *to = *(const float *)from; }

// The thread arrives once its copies have.
FUSEC_INLINE void arrive_after_copies(long long *barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Has the copy engine bring N aligned elements. The barrier's phase lasts until they are there.
template <int N, typename T> FUSEC_INLINE void copy_to_slot(T *to, const T *from, long long *barrier) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "n"(N * (int)sizeof(T)) : "memory");
  copy_bulk<N>(to, from, barrier);
}

// N elements of a slot, which are 16 aligned bytes.
template <int N, typename R, typename T> FUSEC_INLINE void load_from_slot(R *to, const T *from) {
  const uint4 words = *(const uint4 *)from;
  const unsigned r[] = {words.x, words.y, words.z, words.w};
#pragma unroll
  for (int i = 0; i < 4; i++)
    if constexpr (sizeof(T) == 4) to[i] = __uint_as_float(r[i]); else to[i].bits = r[i];
}
template <int N, typename T> FUSEC_INLINE void store_in_slot(T *to, const float *from) {
  if constexpr (sizeof(T) == 4) store_vector<N>(to, from); else store_halves<N>(to, from);
}

FUSEC_INLINE float float_of_bits(unsigned bits) { return __uint_as_float(bits); }

FUSEC_INLINE void warp_barrier() { __syncwarp(); }

// Of two bf16: the largest finite one in place of an infinity or NaN.
FUSEC_INLINE unsigned finite_pair(unsigned pair) {
  asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x7f7f7f7fu));
  return pair;
}

// The block's first four warps transpose each 8 x 8 of N floats, and swizzle it for wgmma.
template <int N> FUSEC_INLINE void transpose_floats(float *tile) {
  constexpr int together = 4, round = 4 * 64;
  const int lane = threadIdx.x % 32, own = threadIdx.x / 32 % 4 * 64;
  const int from = own + lane % 4 * 8 + lane / 4, to = own + lane / 4 * 8 + lane / 16 * 4 + lane % 4;
#pragma unroll
  for (int first = 0; first < N; first += together * round) {
    float held[together][2];
#pragma unroll
    for (int i = 0, at = first; i < together; i++, at += round)
      if (at + own < N) held[i][0] = tile[at + from], held[i][1] = tile[at + from + 32];
    warp_barrier();
#pragma unroll
    for (int i = 0, at = first; i < together; i++, at += round)
      if (at + own < N) tile[at + to] = held[i][0], tile[at + (to ^ 4)] = held[i][1];
  }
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
template <int TRANSPOSED> FUSEC_INLINE void load_matrices(unsigned *to, const void *row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
}

// A warp transposes N 8x8 matrices, of which lane 4g + t has columns 2t and 2t + 1 of row g.
template <int N, typename Half> FUSEC_INLINE void transpose_matrices(Pair<Half> *pairs) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs[i].bits));
}

template <typename Half> FUSEC_INLINE void store_pair(Half *to, const Pair<Half> *from) { *(unsigned *)to = from->bits; }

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

// Metadata lies among halves. It is stored by 16 bits, and loaded by 32.
template <typename Half> FUSEC_INLINE void store_bits(Half *to, unsigned bits) { to->bits = bits; }
FUSEC_INLINE unsigned load_bits(const void *from) { return *(const unsigned *)from; }

// One warp: sums (16x8) += a (16x32) * b (32x8), where a is 2:4 and holds only what it keeps. Lane
// 4g + h has the metadata of terms 16h to 16h + 15: the low half for row g, and the high for g + 8.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205 // The older form is slow on newer GPUs.
#define FUSEC_MMA_SP "mma.sp::ordered_metadata"
#else
#define FUSEC_MMA_SP "mma.sp"
#endif
#define FUSEC_MMA_SPARSE(type) \
  asm(FUSEC_MMA_SP ".sync.aligned.m16n8k32.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9,%10,%11}, {%0,%1,%2,%3}, %12, 0;" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(metadata.bits))
FUSEC_INLINE void mma_sparse(float *sums, const unsigned *a, const unsigned *b, Pair<bf16> metadata) { FUSEC_MMA_SPARSE("bf16"); }
FUSEC_INLINE void mma_sparse(float *sums, const unsigned *a, const unsigned *b, Pair<f16> metadata) { FUSEC_MMA_SPARSE("f16"); }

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

// Four warps start sums (64 x 8 COLUMNS) += a (64x16, or 64x8 floats) * b. Each COLUMNS has its list of registers.
template <typename Half, int COLUMNS, int TRANSPOSED>
FUSEC_INLINE void start_wgmma(float *sums, unsigned long long a, unsigned long long b);

// The same over 32 terms, with a and each warp's metadata as for mma.sp.
template <typename Half, int COLUMNS, int TRANSPOSED>
FUSEC_INLINE void start_sparse_wgmma(float *sums, unsigned long long a, unsigned long long b, unsigned metadata);

// As the first, with each warp's rows of a in its registers, as mma.m16n8k16 has them.
template <typename Half, int COLUMNS, int TRANSPOSED>
FUSEC_INLINE void start_held_wgmma(float *sums, const unsigned *a, unsigned long long b);

#endif
