// Whole numbers of 64 bits.
typedef long long i64;

FUSEC_INLINE i64 floor_div(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0)); }

FUSEC_INLINE i64 floor_mod(i64 a, i64 b) { return b == 0 ? 0 : a - floor_div(a, b) * b; }

FUSEC_INLINE int compare(i64 a, i64 b) { return (a > b) - (a < b); }
