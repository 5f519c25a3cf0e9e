#define FUSEC_INLINE static inline __attribute__((always_inline, unused))
#define infinity __builtin_inff()

// Vectors of eight lanes. No load or store touches memory outside the lanes that it is given.
namespace simd {

typedef float Floats __attribute__((vector_size(32)));
typedef int Ints __attribute__((vector_size(32))); // Also masks: all ones in the lanes that count.
typedef unsigned Bits __attribute__((vector_size(32)));
typedef float Unaligned8 __attribute__((vector_size(32), aligned(4)));
typedef float Unaligned4 __attribute__((vector_size(16), aligned(4)));

FUSEC_INLINE Floats splat(float x) { return Floats{x, x, x, x, x, x, x, x}; }
FUSEC_INLINE Ints splat(int x) { return Ints{x, x, x, x, x, x, x, x}; }
FUSEC_INLINE Ints every(bool holds) { return splat(-(int)holds); }
FUSEC_INLINE Ints from(int start) { return Ints{0, 1, 2, 3, 4, 5, 6, 7} + start; }
FUSEC_INLINE Ints first(int lanes) { return from(0) < lanes; }
FUSEC_INLINE Floats to_float(Ints x) { return __builtin_convertvector(x, Floats); }
FUSEC_INLINE Ints to_int(Floats x) { return __builtin_convertvector(x, Ints); }
FUSEC_INLINE Floats load(const float *p) { return *(const Unaligned8 *)p; }
FUSEC_INLINE void store(float *p, Floats x) { *(Unaligned8 *)p = x; }

template <typename Vector, typename Function> FUSEC_INLINE Vector each(Ints mask, int start, Function f) {
  Vector x{};
#pragma GCC unroll 8
  for (int lane = 0; lane < 8; lane++)
    if (mask[lane])
      x[lane] = f(start + lane);
  return x;
}

#ifdef __AVX__
FUSEC_INLINE bool any(Ints mask) { return __builtin_ia32_movmskps256((Floats)mask) != 0; }
FUSEC_INLINE Floats load(const float *p, Ints mask) { return __builtin_ia32_maskloadps256((const Floats *)p, mask); }
FUSEC_INLINE void store(float *p, Floats x, Ints mask) { __builtin_ia32_maskstoreps256((Floats *)p, mask, x); }
// Without this, GCC loads a vector again for each product that it is in.
FUSEC_INLINE Floats pinned(Floats x) { asm("" : "+x"(x)); return x; }
FUSEC_INLINE Floats root(Floats x) { return __builtin_ia32_sqrtps256(x); }
#else
FUSEC_INLINE bool any(Ints m) { return m[0] | m[1] | m[2] | m[3] | m[4] | m[5] | m[6] | m[7]; }
FUSEC_INLINE Floats load(const float *p, Ints mask) { return each<Floats>(mask, 0, [=](int i) { return p[i]; }); }
FUSEC_INLINE void store(float *p, Floats x, Ints mask) { each<Floats>(mask, 0, [=](int i) { return p[i] = x[i]; }); }
FUSEC_INLINE Floats pinned(Floats x) { return x; }
FUSEC_INLINE Floats root(Floats x) { return each<Floats>(first(8), 0, [=](int i) { return __builtin_sqrtf(x[i]); }); }
#endif

// A masked store is slow on some processors.
template <int lanes> FUSEC_INLINE void store_first(float *p, Floats x) {
  if (lanes >= 4)
    *(Unaligned4 *)p = Unaligned4{x[0], x[1], x[2], x[3]};
#pragma GCC unroll 4
  for (int lane = lanes & 4; lane < lanes; lane++)
    p[lane] = x[lane];
}

template <int... lane> FUSEC_INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, lane...);
#else
  return __builtin_shuffle(a, b, Ints{lane...});
#endif
}

FUSEC_INLINE Floats load_halves(const float *low, const float *high) {
  const Unaligned4 a = *(const Unaligned4 *)low, b = *(const Unaligned4 *)high;
#if defined(__AVX__) && !defined(__clang__)
  return __builtin_ia32_vinsertf128_ps256(__builtin_ia32_ps256_ps(a), b, 1);
#else
  return Floats{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
#endif
}

// The first two patterns are those of pooling and its gradient, without shuffles between halves.
template <int... at> FUSEC_INLINE Floats gather(const float *p) {
  constexpr int offsets[] = {at...}, last = offsets[7];
  constexpr auto digits = [](auto... digit) { long long n = 0; return ((n = n * 16 + digit), ...); };
  if constexpr (((at < 0 || at > last) || ...) || last >= 16)
    return Floats{p[at]...};
  else if constexpr (digits(at...) == 0x02468ace)
    return shuffle<0, 2, 9, 11, 4, 6, 13, 15>(load_halves(p, p + 8), load_halves(p + 3, p + 11));
  else if constexpr (digits(at...) == 0x00112233)
    return shuffle<0, 0, 1, 1, 6, 6, 7, 7>(load_halves(p, p), Floats{});
  else if constexpr (last < 7)
    return shuffle<at...>(load(p, first(last + 1)), Floats{});
  else
    return shuffle<(at < 8 ? at : at + 15 - last)...>(load(p), load(p + last - 7));
}

// pixel() for neighbouring offsets.
template <typename Step> FUSEC_INLINE Floats pixels(const Step &step, int n, int size, int offset, Ints mask) {
  const long long at = (long long)sampleAt(step, n) * size + offset;
  if (!step.feed.pixels)
    return load(step.feed.reals + at, mask);
  const unsigned char *p = step.feed.pixels + at;
  Ints bytes{};
  if (offset >= 0 && offset + 8 <= size) {
    int words[2];
    __builtin_memcpy(words, p, 8);
    bytes = Ints{words[0], words[0], words[0], words[0], words[1], words[1], words[1], words[1]};
    bytes = bytes >> Ints{0, 8, 16, 24, 0, 8, 16, 24} & 255;
  } else if (any(mask)) {
    bytes = each<Ints>(mask, 0, [=](int i) { return p[i]; });
  }
  return to_float(bytes) * (1.0F / 255);
}

} // namespace simd

// The sum of `count` floats of an array that is a whole number of vectors long.
template <int count> FUSEC_INLINE void add_lanes(float *total, const float *lanes) {
  simd::Floats x = simd::first(count) ? simd::load(lanes) : simd::Floats{};
#pragma GCC unroll 8
  for (int i = 8; i < count; i += 8)
    x += simd::first(count - i) ? simd::load(lanes + i) : simd::Floats{};
  simd::Unaligned4 half = simd::Unaligned4{x[0], x[1], x[2], x[3]} + simd::Unaligned4{x[4], x[5], x[6], x[7]};
  half += simd::Unaligned4{half[2], half[3], half[2], half[3]};
  *total = half[0] + half[1];
}

template <typename T> FUSEC_INLINE T imin(T a, T b) { return a < b ? a : b; }
template <typename T> FUSEC_INLINE T max_nan(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <typename T> FUSEC_INLINE T min_nan(T a, T b) { return (a < b) | (a != a) ? a : b; }
FUSEC_INLINE simd::Floats fabsf(simd::Floats x) { return (simd::Floats)((simd::Ints)x & 0x7fffffff); }
FUSEC_INLINE simd::Floats sqrtf(simd::Floats x) { return simd::root(x); }
FUSEC_INLINE simd::Floats rsqrtf(simd::Floats x) { return 1.0f / simd::root(x); }

FUSEC_INLINE simd::Floats erff(simd::Floats x) {
  return simd::each<simd::Floats>(simd::first(8), 0, [=](int i) { return __builtin_erff(x[i]); });
}

FUSEC_INLINE simd::Floats powf(simd::Floats x, simd::Floats y) {
  return simd::each<simd::Floats>(simd::first(8), 0, [=](int i) { return __builtin_powf(x[i], y[i]); });
}

// x = k ln 2 + r with |r| <= ln 2 / 2, and e^r from its series.
FUSEC_INLINE simd::Floats fast_exp(simd::Floats x) {
  const auto low = simd::splat(-88.0f), high = simd::splat(88.8f);
  const auto raised = low > x ? low : x, clamped = high < raised ? high : raised;
  const auto shifted = clamped * 1.44269504f + 12582912.0f; // Rounds to an integer, in its low bits.
  const auto k = shifted - 12582912.0f;
  const auto r = clamped - k * 0.693359375f + k * 2.12194440e-4f, t = r * r;
  const auto series = 1.0f + (r + t * (1.0f / 2 + r * (1.0f / 6) + t * (1.0f / 24 + r * (1.0f / 120) + t * (1.0f / 720))));
  return series * (simd::Floats)(((simd::Bits)shifted + 127u) << 23);
}

// x = 2^k m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
FUSEC_INLINE simd::Floats logf(simd::Floats x) {
  const auto k = (simd::Ints)((simd::Bits)x - 0x3f3504f3u) >> 23;
  const auto m = (simd::Floats)((simd::Bits)x - ((simd::Bits)k << 23)), s = (m - 1.0f) / (m + 1.0f), t = s * s;
  const auto value = simd::to_float(k) * 0.693147181f + 2.0f * s * (1.0f + t * (1.0f / 3 + t * (1.0f / 5 + t * (1.0f / 7 + t * (1.0f / 9)))));
  const auto special = x == 0.0f ? simd::splat(-infinity) : x < 0.0f ? simd::splat(__builtin_nanf("")) : x;
  return (x > 0.0f) & (x < infinity) ? value : special;
}

FUSEC_INLINE simd::Floats sigmoid(simd::Floats x) { return 1.0f / (1.0f + fast_exp(-x)); }

FUSEC_INLINE simd::Floats tanhf(simd::Floats x) {
  const auto t = x * x, far = 2.0f * sigmoid(2.0f * x) - 1.0f;
  const auto near = x * (1.0f - t * (1.0f / 3 - t * (2.0f / 15 - t * (17.0f / 315 - t * (62.0f / 2835)))));
  return t < 0.09f ? near : far;
}

FUSEC_INLINE simd::Floats softplus(simd::Floats x) {
  const auto e = fast_exp(x), u = 1.0f + e, value = logf(u) - ((u - 1.0f) - e) / u; // Undoes u's rounding.
  return x > 20.0f ? x : value;
}

#define FUSEC_SCALAR(name) FUSEC_INLINE float name(float x) { return name(simd::splat(x))[0]; }
FUSEC_SCALAR(fabsf) FUSEC_SCALAR(sqrtf) FUSEC_SCALAR(rsqrtf) FUSEC_SCALAR(fast_exp) FUSEC_SCALAR(logf)
FUSEC_SCALAR(sigmoid) FUSEC_SCALAR(tanhf) FUSEC_SCALAR(softplus)
FUSEC_INLINE float erff(float x) { return __builtin_erff(x); }
FUSEC_INLINE float powf(float x, float y) { return __builtin_powf(x, y); }
