// The kernels of runtime/train/Ceilings.cpp, which defines their constants. Each result is stored, so
// that no work can be left out.
#if CUDA

#define KERNEL(name) extern "C" __global__ void name(const void *, int, float *from, float *to)
#define THREAD ((int)(blockIdx.x * threads + threadIdx.x))

KERNEL(copy_memory) {
  const float4 *__restrict__ source = (const float4 *)from;
  float4 *__restrict__ target = (float4 *)to;
#pragma unroll 4
  for (int i = 0; i < large / 4; i += blocks * threads)
    target[i + THREAD] = source[i + THREAD];
}

// The loads go past L1, and are volatile so that each pass makes them again.
KERNEL(read_cache) {
  float sum = 0;
#pragma unroll 8
  for (int i = 0; i < passes * (small / 4); i += blocks * threads) {
    float x, y, z, w;
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x), "=f"(y), "=f"(z), "=f"(w)
                 : "l"((const float4 *)from + (unsigned)i % (small / 4) + THREAD));
    sum += x + y + z + w;
  }
  to[THREAD] = sum;
}

KERNEL(multiply_add) {
  float chains[16], factor = from[0], term = from[1], sum = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i)
    chains[i] = THREAD + i;
#pragma unroll 16
  for (int round = 0; round < rounds; ++round)
#pragma unroll
    for (int i = 0; i < 16; ++i)
      chains[i] = fmaf(chains[i], factor, term);
#pragma unroll
  for (int i = 0; i < 16; ++i)
    sum += chains[i];
  to[THREAD] = sum;
}

#if PRECISION == 1
#define MMA "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %4, %4, %4}, {%5, %5}, {%0, %1, %2, %3};"
#elif __CUDA_ARCH__ >= 800 // f16 is as fast.
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %4, %4, %4}, {%5, %5}, {%0, %1, %2, %3};"
#else
#define HALF_OF_MMA "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %4}, {%5}, {%0, %1, %2, %3};"
#define MMA HALF_OF_MMA HALF_OF_MMA
#endif

#if PRECISION != 0
KERNEL(multiply_tiles) {
  float tiles[4][4], sum = 0;
  const unsigned a = __float_as_uint(from[THREAD]), b = __float_as_uint(from[THREAD + 1]);
#pragma unroll
  for (int i = 0; i < 16; ++i)
    tiles[i / 4][i % 4] = THREAD + i;
#pragma unroll 4
  for (int round = 0; round < rounds; round += 4)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm volatile(MMA
                   : "+f"(tiles[i][0]), "+f"(tiles[i][1]), "+f"(tiles[i][2]), "+f"(tiles[i][3])
                   : "r"(a), "r"(b));
#pragma unroll
  for (int i = 0; i < 16; ++i)
    sum += tiles[i / 4][i % 4];
  to[THREAD] = sum;
}
#endif

#else

#define KERNEL(name)                                                                               \
  extern "C" void name(const void *, int, float *const *buffers, int block, float *)

#if defined(__AVX512F__)
constexpr int lanes = 16;
#elif defined(__AVX__)
constexpr int lanes = 8;
#else
constexpr int lanes = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * lanes)));

KERNEL(copy_memory) {
  constexpr long share = large / blocks;
  __builtin_memcpy(buffers[1] + block * share, buffers[0] + block * share, 4 * share);
}

KERNEL(read_cache) {
  const volatile Vector *from = (const Vector *)(buffers[0] + block * (small / blocks));
  Vector sums[4] = {};
  for (int pass = 0; pass < passes; ++pass)
    for (int i = 0; i < small / blocks / lanes; i += 4)
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j)
        sums[j] += from[i + j];
  ((Vector *)buffers[1])[block] = sums[0] + sums[1] + sums[2] + sums[3];
}

// A round is 128 multiply-adds, at any width.
KERNEL(multiply_add) {
  const Vector factor = ((const Vector *)buffers[0])[0], term = ((const Vector *)buffers[0])[1];
  Vector chains[8], sum = {};
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i)
    chains[i] = factor + (float)i;
  for (int round = 0; round < rounds * (16 / lanes); ++round)
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i)
      chains[i] = chains[i] * factor + term;
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i)
    sum += chains[i];
  ((Vector *)buffers[1])[block] = sum;
}

#endif
