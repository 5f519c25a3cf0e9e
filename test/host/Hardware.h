// The host's version of codegen/prelude/cuda_hardware.inc. It is pasted in front of emitted CUDA,
// so it has no includes; the program that loads the result defines the functions.
#pragma once

namespace fusec::host {

int thread_index();
int block_index();
int cycle_count();
float *shared_memory();
void block_barrier();
void await_previous_kernel();

float lane_value(float value, int lane);
float lane_xor(float value, int mask);
void mma_tf32(float *sums, const float *a, const float *b);

void storeVector(float *to, const float *from, int count);
void copyAsync(float *to, const float *from, int count);
void commit_copies();
void awaitCopies(int pendingGroups);

void openMailbox(float *mailbox, int count);
void cluster_arrive();
void cluster_wait();
void cluster_send(float *to, float *mailbox, int rank, float value);
void await_mailbox(float *mailbox);
void begin_bulk_copies();
void copyBulk(float *to, const float *from, int count, float *mailbox);

int warp_index();
unsigned shared_address(const void *pointer);
unsigned packHalves(float low, float high, bool isF16);
float unpackHalf(unsigned pair, int half, bool isF16);
float loadHalf(const void *from, bool isF16);
void storeHalves(void *to, const float *from, int count, bool isF16);
void loadWords(void *to, const void *from, int count, bool wanted);
void open_barrier(long long *barrier, int count);
void await_barrier(long long *barrier, int parity);
void arrive_at_barrier(long long *barrier);
void finish_reading();
void copy_or_clear(void *to, const void *from, bool wanted);
void copyFirstBytes(void *to, const void *from, int bytes);
void copy_float_or_clear(void *to, const float *from, bool wanted);
void load_float_from_slot(float *to, const void *from);
void arrive_after_copies(long long *barrier);
void copyToSlot(void *to, const void *from, int words, long long *barrier);
void loadMatrices(unsigned *to, const void *row, bool transposed);
unsigned transposeMatrix(unsigned pair);
void loadVector(float *to, const float *from, int count);
void multiplyPairs(float *sums, const unsigned *a, const unsigned *b, bool isF16);
void storeBytes(void *to, int count, unsigned bits);
void load_signs_if(float *to, const void *signs, int vector, bool wanted);
void store_bits(void *to, unsigned bits);
unsigned load_bits(const void *from);
void multiplySparse(float *sums, const unsigned *a, const unsigned *b, unsigned metadata,
                    bool isF16);
void beginProducts(float *sums, int count);
void startWgmma(float *sums, int columns, bool transposed, unsigned long long a,
                unsigned long long b, bool isF16);
void startFloatWgmma(float *sums, int columns, unsigned long long a, unsigned long long b);
void loadFromSlot(void *to, const void *from);
void storeInSlot(void *to, const void *from);
void transposeFloats(float *tile, int count);
void startHeldWgmma(float *sums, int columns, bool transposed, const unsigned *a,
                    unsigned long long b, bool isF16);
void startSparseWgmma(float *sums, int columns, bool transposed, unsigned long long a,
                      unsigned long long b, unsigned metadata, bool isF16);
void awaitProducts(float *sums);

bool keepsSharedMemory();

} // namespace fusec::host

#ifdef FUSEC_HOST_RUN
#define FUSEC_INLINE inline __attribute__((visibility("hidden")))
#define FUSEC_KERNEL(threads, blocks) extern "C"
#define FUSEC_CLUSTER(blocks)
#define infinity __builtin_inff()
// Errors name the line of the caller, so these must not be frames of their own.
#define FUSEC_HOST_HELPER __attribute__((always_inline)) static inline

using namespace fusec::host;

extern "C" {
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float);
float sqrtf(float), fabsf(float), erff(float), tanhf(float), floorf(float), powf(float, float);
float sinf(float), cosf(float), rintf(float);
float fmaxf(float, float), fminf(float, float), copysignf(float, float), fmaf(float, float, float);
}

/// Models are launched one by one, each as the second of its launch: see entryFor().
FUSEC_INLINE int model_index() { return 1; }
FUSEC_INLINE float rsqrtf(float x) { return 1 / sqrtf(x); }
FUSEC_INLINE float fast_exp2(float x) { return exp2f(x); }
FUSEC_INLINE float fast_exp(float x) { return expf(x); }
FUSEC_INLINE float exact_mod(float a, float b) {
  const float rest = __builtin_fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
FUSEC_INLINE float exact_mul(float a, float b) {
  volatile float product = a * b; // Never part of a fused multiply-add.
  return product;
}
FUSEC_INLINE float exact_div(float a, float b) { return a / b; }
FUSEC_INLINE float exact_sqrt(float x) { return sqrtf(x); }
FUSEC_INLINE float load_if(bool wanted, const float *address) { return wanted ? *address : 0; }
FUSEC_INLINE float load_shared_if(bool wanted, const float *address) {
  return load_if(wanted, address);
}
FUSEC_INLINE unsigned lanes_alike(int value) {
  unsigned alike = 0;
  for (int lane = 0; lane < 32; ++lane)
    alike |= unsigned{lane_value(static_cast<float>(value), lane) == static_cast<float>(value)}
             << lane;
  return alike;
}
FUSEC_INLINE int count_bits(unsigned mask) {
  int count = 0;
  for (; mask != 0; mask &= mask - 1)
    ++count;
  return count;
}
// Atomic accesses do not race.
__attribute__((no_sanitize_thread, noinline)) static int add_to_word(int *word, int step) {
  return (*word += step) - step;
}
__attribute__((no_sanitize_thread, noinline)) static int read_word(const int *word) {
  return *word;
}
FUSEC_INLINE void memory_fence() {}
FUSEC_INLINE void prefetch(const void * /*address*/) {}
FUSEC_INLINE float max_nan(float a, float b) { return a > b || a != a ? a : b; }

template <int N> FUSEC_HOST_HELPER void load_vector(float *to, const float *from) {
  static_assert(N == 2 || N == 4);
  loadVector(to, from, N);
}

template <int N> FUSEC_HOST_HELPER void store_vector(float *to, const float *from) {
  static_assert(N == 2 || N == 4);
  storeVector(to, from, N);
}

template <int N> FUSEC_HOST_HELPER void copy_async(float *to, const float *from) {
  static_assert(N == 1 || N == 2 || N == 4);
  copyAsync(to, from, N);
}

template <int N> FUSEC_HOST_HELPER void copy_bulk(float *to, const float *from, float *mailbox) {
  static_assert(N % 4 == 0);
  copyBulk(to, from, N, mailbox);
}

template <typename Grid> FUSEC_HOST_HELPER bool starts_cold(Grid &, int slot, int ago) {
  return !keepsSharedMemory() || slot < ago;
}

template <int K> FUSEC_HOST_HELPER void await_copies() { awaitCopies(K); }
template <int N> FUSEC_HOST_HELPER void open_mailbox(float *mailbox) {
  if (thread_index() == 0)
    openMailbox(mailbox, N);
}

template <bool F16> struct HostHalf {
  static constexpr bool isF16 = F16;
  unsigned short bits;
  __attribute__((always_inline)) operator float() const { return loadHalf(this, F16); }
  __attribute__((always_inline)) void operator=(float value) { storeHalves(this, &value, 1, F16); }
  FUSEC_HOST_HELPER float unpack(unsigned pair, int half) { return unpackHalf(pair, half, F16); }
  FUSEC_HOST_HELPER unsigned pack(float low, float high) { return packHalves(low, high, F16); }
  FUSEC_HOST_HELPER void multiply(float *sums, const unsigned *a, const unsigned *b) {
    multiplyPairs(sums, a, b, F16);
  }
};
using bf16 = HostHalf<false>;
using f16 = HostHalf<true>;

template <typename Half> FUSEC_HOST_HELPER float load_half_if(bool wanted, const Half *address) {
  return wanted ? *address : 0.0F;
}
template <int N> FUSEC_HOST_HELPER void store_bytes(void *to, int first, unsigned bits) {
  storeBytes(static_cast<char *>(to) + first, N, bits);
}
template <int N, typename Half> FUSEC_HOST_HELPER void store_halves(Half *to, const float *from) {
  storeHalves(to, from, N, Half::isF16);
}
template <int N, typename T>
FUSEC_HOST_HELPER void load_vector_if(void *to, const T *from, bool wanted) {
  constexpr int words = N * sizeof(T) / 4;
  static_assert(words == 1 || words == 2 || words == 4);
  loadWords(to, from, words, wanted);
}
#define load_constant_if load_vector_if
#define load_last_vector_if load_vector_if
#define load_last_constant_if load_vector_if
template <int N, typename T>
FUSEC_HOST_HELPER void copy_to_slot(T *to, const T *from, long long *barrier) {
  static_assert(N * sizeof(T) % 16 == 0);
  copyToSlot(to, from, N * sizeof(T) / 4, barrier);
}
template <typename T>
FUSEC_HOST_HELPER void copy_first_or_clear(T *to, const T *from, bool wanted, int count) {
  copyFirstBytes(to, from, wanted ? count * static_cast<int>(sizeof(T)) : 0);
}
template <int N, typename T> FUSEC_HOST_HELPER void load_from_slot(void *to, const T *from) {
  static_assert(N * sizeof(T) == 16);
  loadFromSlot(to, from);
}
template <int N, typename T> FUSEC_HOST_HELPER void store_in_slot(T *to, const float *from) {
  static_assert(N * sizeof(T) == 16);
  if constexpr (sizeof(T) == sizeof(float)) {
    storeInSlot(to, from);
  } else {
    const unsigned words[] = {T::pack(from[0], from[1]), T::pack(from[2], from[3]),
                              T::pack(from[4], from[5]), T::pack(from[6], from[7])};
    storeInSlot(to, words);
  }
}
FUSEC_INLINE float float_of_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
FUSEC_INLINE void warp_barrier() { lane_value(0, 0); }
FUSEC_INLINE unsigned finite_pair(unsigned pair) {
  auto finite = [](unsigned half) {
    return half % 0x8000 > 0x7f7f ? half / 0x8000 * 0x8000 + 0x7f7f : half;
  };
  return finite(pair % 0x10000) | finite(pair >> 16) << 16;
}
template <int N> FUSEC_HOST_HELPER void transpose_floats(float *tile) { transposeFloats(tile, N); }
template <int N> FUSEC_HOST_HELPER void set_registers() { static_assert(N % 8 == 0); }
template <int TRANSPOSED> FUSEC_HOST_HELPER void load_matrices(unsigned *to, const void *row) {
  loadMatrices(to, row, TRANSPOSED);
}
template <int N, typename Pair> FUSEC_HOST_HELPER void transpose_matrices(Pair *pairs) {
  for (int i = 0; i < N; ++i)
    pairs[i].bits = transposeMatrix(pairs[i].bits);
}
template <typename Half, typename Pair>
FUSEC_HOST_HELPER void store_pair(Half *to, const Pair *from) {
  const float values[] = {Half::unpack(from->bits, 0), Half::unpack(from->bits, 1)};
  store_halves<2>(to, values);
}
template <int N> FUSEC_HOST_HELPER void begin_products(float *sums) { beginProducts(sums, N); }
template <int N> FUSEC_HOST_HELPER void await_products(float *sums) { awaitProducts(sums); }
template <typename Half, int COLUMNS, int TRANSPOSED>
FUSEC_HOST_HELPER void start_wgmma(float *sums, unsigned long long a, unsigned long long b) {
  static_assert(COLUMNS <= 32);
  if constexpr (sizeof(Half) == sizeof(float))
    startFloatWgmma(sums, COLUMNS, a, b);
  else
    startWgmma(sums, COLUMNS, TRANSPOSED, a, b, Half::isF16);
}
template <typename Half, int COLUMNS, int TRANSPOSED>
FUSEC_HOST_HELPER void start_held_wgmma(float *sums, const unsigned *a, unsigned long long b) {
  startHeldWgmma(sums, COLUMNS, TRANSPOSED, a, b, Half::isF16);
}
template <typename Half, int COLUMNS, int TRANSPOSED>
FUSEC_HOST_HELPER void start_sparse_wgmma(float *sums, unsigned long long a, unsigned long long b,
                                          unsigned metadata) {
  startSparseWgmma(sums, COLUMNS, TRANSPOSED, a, b, metadata, Half::isF16);
}
template <template <typename> typename Pair, typename Half>
FUSEC_HOST_HELPER void mma_sparse(float *sums, const unsigned *a, const unsigned *b,
                                  Pair<Half> metadata) {
  multiplySparse(sums, a, b, metadata.bits, Half::isF16);
}
#if __CUDA_ARCH__ == 900
#define __CUDA_ARCH_FEAT_SM90_ALL
#endif
#endif
