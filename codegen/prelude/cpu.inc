// The C library's functions do not vectorise, so these have no calls and no branches.
#define FUSEC_INLINE static inline __attribute__((always_inline, unused))
#define infinity __builtin_inff()

FUSEC_INLINE float from_bits(int bits) { return __builtin_bit_cast(float, bits); }
FUSEC_INLINE int imin(int a, int b) { return a < b ? a : b; }
FUSEC_INLINE float max_nan(float a, float b) { return (a > b) | (a != a) ? a : b; }
FUSEC_INLINE float min_nan(float a, float b) { return (a < b) | (a != a) ? a : b; }
FUSEC_INLINE float fabsf(float x) { return __builtin_fabsf(x); }
FUSEC_INLINE float sqrtf(float x) { return __builtin_sqrtf(x); }
FUSEC_INLINE float rsqrtf(float x) { return 1.0f / __builtin_sqrtf(x); }
FUSEC_INLINE float erff(float x) { return __builtin_erff(x); }
FUSEC_INLINE float powf(float x, float y) { return __builtin_powf(x, y); }

// x = k ln 2 + r with |r| <= ln 2 / 2, and e^r from its series.
FUSEC_INLINE float fast_exp(float x) {
  const float clamped = x < -88.0f ? -88.0f : x > 88.8f ? 88.8f : x;
  const float shifted = clamped * 1.44269504f + 12582912.0f; // Rounds to an integer, in its low bits.
  const float k = shifted - 12582912.0f;
  const float r = clamped - k * 0.693359375f + k * 2.12194440e-4f;
  const float series = 1.0f + r * (1.0f + r * (1.0f / 2 + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
  return series * from_bits((int)((__builtin_bit_cast(unsigned, shifted) + 127u) << 23));
}

// x = 2^k m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
FUSEC_INLINE float logf(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  const int k = (int)(bits - 0x3f3504f3u) >> 23;
  const float m = from_bits((int)(bits - ((unsigned)k << 23))), s = (m - 1.0f) / (m + 1.0f), t = s * s;
  const float value = k * 0.693147181f + 2.0f * s * (1.0f + t * (1.0f / 3 + t * (1.0f / 5 + t * (1.0f / 7 + t * (1.0f / 9)))));
  const float special = x == 0.0f ? -__builtin_inff() : x < 0.0f ? __builtin_nanf("") : x;
  return (x > 0.0f) & (x < __builtin_inff()) ? value : special;
}

FUSEC_INLINE float sigmoid(float x) { return 1.0f / (1.0f + fast_exp(-x)); }

FUSEC_INLINE float tanhf(float x) {
  const float t = x * x, far = 2.0f * sigmoid(2.0f * x) - 1.0f;
  const float near = x * (1.0f - t * (1.0f / 3 - t * (2.0f / 15 - t * (17.0f / 315 - t * (62.0f / 2835)))));
  return t < 0.09f ? near : far;
}

FUSEC_INLINE float softplus(float x) {
  const float e = fast_exp(x), u = 1.0f + e, value = logf(u) - ((u - 1.0f) - e) / u; // Undoes u's rounding.
  return x > 20.0f ? x : value;
}
