#ifndef FUSEC_HOST_RUN

// A half is only stored: arithmetic is in floats. Two of them make a pair, in one register.
// multiply() is for a warp: sums (16x8) += a (16x16) * b (16x8), in the fragment layouts of PTX's mma.m16n8k16.
struct bf16 {
  unsigned short bits;
  FUSEC_INLINE operator float() const { return unpack(bits, 0); }
  FUSEC_INLINE void operator=(float value) { bits = pack(value, 0.0f); }

  static FUSEC_INLINE float unpack(unsigned pair, int half) { return __uint_as_float(half ? pair & 0xffff0000u : pair << 16); }
  static FUSEC_INLINE unsigned pack(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static FUSEC_INLINE void multiply(float *sums, const unsigned *a, const unsigned *b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
};

// IEEE's half. It is only stored: arithmetic is in floats. Two of them make a pair, in one register.
// multiply() is for a warp: sums (16x8) += a (16x16) * b (16x8), in the fragment layouts of PTX's mma.m16n8k16.
struct f16 {
  unsigned short bits;
  FUSEC_INLINE operator float() const { return unpack(bits, 0); }
  FUSEC_INLINE void operator=(float value) { bits = pack(value, 0.0f); }

  static FUSEC_INLINE float unpack(unsigned pair, int half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(pair >> half * 16)));
    return value;
  }
  static FUSEC_INLINE unsigned pack(float low, float high) {
    unsigned pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("{\n.reg .f16 h, l;\ncvt.rn.f16.f32 h, %1;\ncvt.rn.f16.f32 l, %2;\nmov.b32 %0, {l, h};\n}" : "=r"(pair) : "f"(high), "f"(low));
#endif
    return pair;
  }
  static FUSEC_INLINE void multiply(float *sums, const unsigned *a, const unsigned *b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    for (int i = 0; i < 2; i++)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
#endif
  }
};

// A guarded load that the compiler cannot put into a branch.
template <typename Half> FUSEC_INLINE float load_half_if(bool wanted, const Half *address) {
  unsigned short bits = 0;
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p ld.global.u16 %0, [%1];\n}" : "+h"(bits) : "l"(address), "r"((int)wanted));
  return Half::unpack(bits, 0);
}

// Rounds N (2, 4 or 8) values, and stores them at an aligned address.
template <int N, typename Half> FUSEC_INLINE void store_halves(Half *to, const float *from) {
  float pairs[N / 2];
#pragma unroll
  for (int i = 0; i < N / 2; i++) pairs[i] = __uint_as_float(Half::pack(from[2 * i], from[2 * i + 1]));
  if constexpr (N == 2) *(float *)to = pairs[0];
  else store_vector<N / 2>((float *)to, pairs);
}

#endif

template <typename Half> struct Pair { unsigned bits; };

// N halves in registers.
template <typename Half, int N> struct Packed {
  Pair<Half> pairs[N / 2];
  FUSEC_INLINE float operator[](int i) const { return Half::unpack(pairs[i / 2].bits, i % 2); }
  FUSEC_INLINE Pair<Half> *at(int i) { return pairs + i / 2; }
};

// They are ready before whatever follows, as wgmma needs them to be.
template <int N, typename Half> FUSEC_INLINE void pack_halves(Pair<Half> *to, const float *from) {
#pragma unroll
  for (int i = 0; i < N / 2; i++) {
    to[i].bits = Half::pack(from[2 * i], from[2 * i + 1]);
    asm volatile("" : "+r"(to[i].bits));
  }
}

FUSEC_INLINE float round_bf16(float x) { return bf16::unpack(bf16::pack(0.0f, x), 1); }

FUSEC_INLINE float round_f16(float x) { return f16::unpack(f16::pack(0.0f, x), 1); }

FUSEC_INLINE float cut_tf32(float x) {
  union { float value; unsigned bits; } cut = {x};
  cut.bits &= ~0x1fffu;
  return cut.value;
}

// The same as mma_tf32 on a[0..4), b[0..2) and then on a[4..8), b[2..4), rounded to halves.
template <typename Half> FUSEC_INLINE void mma_halves(float *sums, const float *a, const float *b) {
  const unsigned left[] = {Half::pack(a[0], a[4]), Half::pack(a[1], a[5]), Half::pack(a[2], a[6]), Half::pack(a[3], a[7])};
  const unsigned right[] = {Half::pack(b[0], b[2]), Half::pack(b[1], b[3])};
  Half::multiply(sums, left, right);
}

FUSEC_INLINE void mma_bf16(float *sums, const float *a, const float *b) { mma_halves<bf16>(sums, a, b); }

FUSEC_INLINE void mma_f16(float *sums, const float *a, const float *b) { mma_halves<f16>(sums, a, b); }
