// Good to 3e-5 of its value, which is far finer than a half, in half the instructions of erff. The
// polynomial is a minimax fit to -log2(1 - erf(a)) / a.
FUSEC_INLINE float coarse_erf(float x) {
  const float a = fabsf(x);
  const float p = (((0.00299608433f * a - 0.0297972047f) * a + 0.148936876f) * a + 0.918376522f) * a + 1.6279082f;
  return a < 0.0078125f ? x * 1.12837917f : copysignf(1.0f - fast_exp2(-a * p), x);
}

// A byte for each four of N lanes, with a bit for each that a rectifier lets through.
template <int N> FUSEC_INLINE void store_signs(void *signs, int first, const float *lanes) {
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < N; i++) bits |= lanes[i] <= 0 ? 0 : 1 << (i + i / 4 * 4);
  store_bytes<N / 4>(signs, first, bits);
}

FUSEC_INLINE float lane_sign(float signs, int lane) {
  const union { float word; unsigned bits; } held = {signs};
  return held.bits & 1 << (lane + lane / 4 * 4) ? 1.0f : 0.0f;
}

// Products of tiles in shared memory: sums += a * b, over 16 terms. Both are made of 8x8 core
// matrices, which are APART along the rows of a and along each line of b's columns. The
// second eight terms are `a_deep` and `b_deep` elements further. A core matrix has the terms innermost,
// or in b, if TRANSPOSED, the columns. The sums are [ROWS][LINES][COLUMNS] fragments of mma.m16n8.
template <int ROWS, int LINES, int COLUMNS, int TRANSPOSED, int APART = 64, typename Half>
FUSEC_INLINE void multiply_halves(float *sums, const Half *a, int a_deep, const Half *b, int b_deep, int b_line) {
  const int lane = thread_index() % 32;
  unsigned left[ROWS][4], right[4];
#pragma unroll
  for (int i = 0; i < ROWS; i++) load_matrices<0>(left[i], a + (i * 2 + lane / 8 % 2) * APART + lane % 8 * 8 + lane / 16 * a_deep);
#pragma unroll
  for (int line = 0; line < LINES; line++)
#pragma unroll
    for (int j = 0; j < COLUMNS; j++) {
      if (j % 2 == 0)
        load_matrices<TRANSPOSED>(right, b + line * b_line + (j + 1 < COLUMNS ? j + lane / 16 : j) * APART + lane / 8 % 2 * b_deep + lane % 8 * 8);
#pragma unroll
      for (int i = 0; i < ROWS; i++) Half::multiply(sums + ((i * LINES + line) * COLUMNS + j) * 4, left[i], right + j % 2 * 2);
    }
}

// As multiply_halves, on floats. Lane t of four takes floats 2t and 2t + 1 of a row as terms t and t + 4.
template <int ROWS, int LINES, int COLUMNS, int TRANSPOSED>
FUSEC_INLINE void multiply_tf32(float *sums, const float *a, int a_deep, const float *b, int b_deep, int b_line) {
  const int lane = thread_index() % 32;
#pragma unroll
  for (int k = 0; k < 2; k++) {
    float left[ROWS][4], right[2];
#pragma unroll
    for (int i = 0; i < 2 * ROWS; i++) {
      float pair[2];
      load_vector<2>(pair, a + k * a_deep + i * 64 + lane * 2);
      left[i / 2][i % 2] = pair[0], left[i / 2][i % 2 + 2] = pair[1];
    }
#pragma unroll
    for (int j = 0; j < LINES * COLUMNS; j++) {
      const float *matrix = b + k * b_deep + j / COLUMNS * b_line + j % COLUMNS * 64;
      if constexpr (TRANSPOSED) right[0] = matrix[lane % 4 * 8 + lane / 4], right[1] = matrix[lane % 4 * 8 + lane / 4 + 32];
      else load_vector<2>(right, matrix + lane * 2);
#pragma unroll
      for (int i = 0; i < ROWS; i++) mma_tf32(sums + (i * LINES * COLUMNS + j) * 4, left[i], right);
    }
  }
}

// As multiply_tf32, in full precision and so without tensor cores. For the same sums, a lane reads
// two rows of each 16 in a, and two columns of each 8 in b. If TRANSPOSED, those two rows alternate
// in a, four terms to a vector. All the factors of a sum then lie in one bank of the registers, so
// ptxas can put the sum into the other.
template <int ROWS, int LINES, int COLUMNS, int TRANSPOSED>
FUSEC_INLINE void multiply_f32(float *sums, const float *a, int a_deep, const float *b, int b_deep, int b_line) {
  const int lane = thread_index() % 32;
#pragma unroll(TRANSPOSED ? 4 : 2)
  for (int quad = 0; quad < 4; quad++) {
    float left[2 * ROWS][4], right[8];
#pragma unroll
    for (int i = 0; i < 2 * ROWS; i++)
      load_vector<4>(left[i], a + quad / 2 * a_deep + i / 2 * 128 + lane / 4 * 8 + (TRANSPOSED ? quad % 2 * 64 + i % 2 * 4 : i % 2 * 64 + quad % 2 * 4));
    // A load has one term of two columns if TRANSPOSED, and else four terms of one.
    constexpr int terms = TRANSPOSED ? 1 : 4;
#pragma unroll
    for (int i = 0; i < 4 / terms * LINES * COLUMNS; i++) {
      const int first = i / (LINES * COLUMNS), j = i % (LINES * COLUMNS);
      const float *matrix = b + quad / 2 * b_deep + j / COLUMNS * b_line + j % COLUMNS * 64;
      if constexpr (TRANSPOSED) load_vector<2>(right, matrix + (quad % 2 * 4 + first) * 8 + lane % 4 * 2);
      else load_vector<4>(right, matrix + lane % 4 * 16 + quad % 2 * 4), load_vector<4>(right + 4, matrix + lane % 4 * 16 + 8 + quad % 2 * 4);
#pragma unroll
      for (int k = 0; k < terms; k++)
#pragma unroll
        for (int e = 0; e < 4 * ROWS; e++) { // Down one column and up the next, so that each reuses a register.
          const int column = e / (2 * ROWS), row = column ? 4 * ROWS - 1 - e : e;
          const float factor = TRANSPOSED ? left[row / 2 * 2 + first / 2][first % 2 * 2 + row % 2] : left[row][k];
          sums[(row / 2 * LINES * COLUMNS + j) * 4 + row % 2 * 2 + column] += factor * right[column * terms + k];
        }
    }
  }
}

// How wgmma finds a tile that is not swizzled: its start, and the steps between its core matrices
// along the sum and across it. Those are given in halves, and all are kept in units of 16 bytes.
FUSEC_INLINE unsigned long long describe_tile(const void *start, int deep, int across = 64) {
  return (shared_address(start) >> 4 & 0x3fff) | (unsigned long long)(deep / 8) << 16 | (unsigned long long)(across / 8) << 32;
}

// As multiply_halves, by four warps with 16 of every 64 rows each, between begin_products() and await_products().
template <int ROWS, int LINES, int COLUMNS, int TRANSPOSED, int APART = 64, typename Half>
FUSEC_INLINE void multiply_warpgroup(float *sums, const Half *a, int a_deep, const Half *b, int b_deep, int b_line) {
#pragma unroll
  for (int i = 0; i < ROWS; i++, sums += LINES * COLUMNS * 4, a += 8 * APART)
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#pragma unroll
    for (int line = 0; line < LINES; line++)
      start_wgmma<Half, COLUMNS, TRANSPOSED>(sums + line * COLUMNS * 4, describe_tile(a, a_deep, APART), describe_tile(b + line * b_line, b_deep, APART));
#else // wgmma needs -arch=sm_90a.
    multiply_halves<1, LINES, COLUMNS, TRANSPOSED, APART>(sums, a + thread_index() / 32 % 4 * 2 * APART, a_deep, b, b_deep, b_line);
#endif
}

// A float is exactly the sum of three bf16, its pieces. This makes a pair of each from two floats.
// Only the last piece can be infinite. It meets only first pieces, which are zero only if their float is.
template <int PIECES> FUSEC_INLINE void split_pair(unsigned *pairs, float low, float high) {
#pragma unroll
  for (int piece = 0; piece < PIECES; piece++) {
    pairs[piece] = piece + 1 < PIECES ? finite_pair(bf16::pack(low, high)) : bf16::pack(low, high);
    low -= bf16::unpack(pairs[piece], 0), high -= bf16::unpack(pairs[piece], 1);
  }
}

// A vector of each from eight floats.
template <int PIECES = 3> FUSEC_INLINE void split_vector(float *pieces, const float *vector) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    unsigned pairs[PIECES];
    split_pair<PIECES>(pairs, vector[2 * i], vector[2 * i + 1]);
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) pieces[4 * piece + i] = float_of_bits(pairs[piece]);
  }
}

// The same within shared memory, from the two halves of a vector, to places that are APART.
template <int PIECES, int APART> FUSEC_INLINE void split_from_slot(bf16 *to, const float *first, const float *second) {
  float vector[8], pieces[4 * PIECES];
  load_from_slot<4>(vector, first), load_from_slot<4>(vector + 4, second);
  split_vector<PIECES>(pieces, vector);
#pragma unroll
  for (int piece = 0; piece < PIECES; piece++) store_in_slot<4>((float *)(to + piece * APART), pieces + 4 * piece);
}

// As pack_halves, for each piece of N floats in turn.
template <int N, int PIECES> FUSEC_INLINE void pack_pieces(Pair<bf16> *to, const float *from) {
#pragma unroll
  for (int i = 0; i < N / 2; i++) {
    unsigned pairs[PIECES];
    split_pair<PIECES>(pairs, from[2 * i], from[2 * i + 1]);
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      asm volatile("" : "+r"(pairs[piece]));
      to[piece * N / 2 + i].bits = pairs[piece];
    }
  }
}

// Stores them as a row of three core matrices that follow each other.
FUSEC_INLINE void store_pieces(float *to, const float *vector) {
  float pieces[12];
  split_vector(pieces, vector);
#pragma unroll
  for (int piece = 0; piece < 3; piece++) store_vector<4>(to + 32 * piece, pieces + 4 * piece);
}

// The block's first four warps do so in place, for N swizzled vectors with room for that after every eight.
template <int N> FUSEC_INLINE void split_floats(float *tile) {
  constexpr int together = 4;
  const int thread = thread_index() % 128, row = thread % 8;
#pragma unroll
  for (int first = 0; first < N; first += together * 128) {
    float held[together][8], pieces[12];
#pragma unroll
    for (int i = 0; i < 2 * together; i++)
      if (const int vector = first + i / 2 * 128 + thread; vector < N)
        load_from_slot<4>(held[i / 2] + i % 2 * 4, tile + vector / 8 * 96 + row * 8 + (i % 2 ^ row / 4) * 4);
    warp_barrier();
#pragma unroll
    for (int i = 0; i < together; i++)
      if (const int vector = first + i * 128 + thread; vector < N) {
        split_vector(pieces, held[i]);
#pragma unroll
        for (int piece = 0; piece < 3; piece++) store_in_slot<4>(tile + vector / 8 * 96 + 32 * piece + row * 4, pieces + 4 * piece);
      }
  }
}

// As multiply_warpgroup, on one piece of each operand. The distances are in floats.
template <int ROWS, int LINES, int COLUMNS, int TRANSPOSED>
FUSEC_INLINE void multiply_pieces_warpgroup(float *sums, const float *a, int a_deep, const float *b, int b_deep, int b_line) {
  multiply_warpgroup<ROWS, LINES, COLUMNS, TRANSPOSED, 192>(sums, (const bf16 *)a, 2 * a_deep, (const bf16 *)b, 2 * b_deep, 2 * b_line);
}

template <int N> FUSEC_INLINE void add_sums(float *sums, const float *more) {
#pragma unroll
  for (int i = 0; i < N; i++) sums[i] += more[i];
}

// As multiply_warpgroup on floats, with the swizzle of 32 bytes: in the second four of every eight rows or columns,
// terms 0 to 3 and 4 to 7 have changed places.
template <int ROWS, int LINES, int COLUMNS, int TRANSPOSED>
FUSEC_INLINE void multiply_tf32_warpgroup(float *sums, const float *a, int a_deep, const float *b, int b_deep, int b_line) {
#pragma unroll
  for (int i = 0; i < 2 * ROWS * LINES; i++) {
    const int k = i / (ROWS * LINES), tile = i % (ROWS * LINES);
    const float *rows = a + k * a_deep + tile / LINES * 512, *columns = b + k * b_deep + tile % LINES * b_line;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    constexpr unsigned long long swizzle = 3ull << 62;
    start_wgmma<float, COLUMNS, 0>(sums + tile * COLUMNS * 4, describe_tile(rows, 8, 128) | swizzle, describe_tile(columns, 8, 128) | swizzle);
#else
    const int lane = thread_index() % 32, low = lane / 4 * 8 + lane / 16 * 4 + lane % 4, high = low ^ 4;
    rows += thread_index() / 32 % 4 * 128;
    const float left[] = {rows[low], rows[low + 64], rows[high], rows[high + 64]};
#pragma unroll
    for (int j = 0; j < COLUMNS; j++) {
      const float right[] = {columns[j * 64 + low], columns[j * 64 + high]};
      mma_tf32(sums + (tile * COLUMNS + j) * 4, left, right);
    }
#endif
  }
}

// Packs 16 terms that are 2:4: two values of each four, and as metadata their places, in two bits
// each and ascending. A third value can only be NaN, and is added to the second so that it shows.
template <typename Half> FUSEC_INLINE void store_sparse(Half *to, Half *metadata, const float *terms) {
  float kept[8];
  unsigned places = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float a = terms[4 * i], b = terms[4 * i + 1], c = terms[4 * i + 2], d = terms[4 * i + 3];
    const int first = a != 0 ? 0 : b != 0 ? 1 : 2, second = first < 1 && b != 0 ? 1 : first < 2 && c != 0 ? 2 : 3;
    kept[2 * i] = first == 0 ? a : first == 1 ? b : c;
    kept[2 * i + 1] = (first < 1 ? b : 0.0f) + (first < 2 ? c : 0.0f) + d;
    places |= (first + 4 * second) << 4 * i;
  }
  store_halves<8>(to, kept);
  store_bits(metadata, places);
}

// A lane's metadata for tiles of rows that are APART, of which each warp has 16. That of the second
// 16 terms is `deep` elements further.
template <int ROWS, int APART, typename Half> FUSEC_INLINE void load_metadata(Pair<Half> *to, const Half *from, int deep) {
  const int thread = thread_index();
#pragma unroll
  for (int i = 0; i < ROWS; i++) to[i].bits = load_bits(from + i * APART + thread / 4 * 2 % APART + thread % 2 * deep);
}

// As multiply_halves, over 32 terms of which a holds 16. So b is four core matrices deep.
template <int ROWS, int LINES, int COLUMNS, int TRANSPOSED, typename Half>
FUSEC_INLINE void multiply_sparse(float *sums, const Half *a, int a_deep, const Half *b, int b_deep, int b_line, const Pair<Half> *metadata) {
  const int lane = thread_index() % 32;
  unsigned left[ROWS][4], right[4];
#pragma unroll
  for (int i = 0; i < ROWS; i++) load_matrices<0>(left[i], a + i * 128 + lane % 16 * 8 + lane / 16 * a_deep);
#pragma unroll
  for (int j = 0; j < LINES * COLUMNS; j++) {
    load_matrices<TRANSPOSED>(right, b + j / COLUMNS * b_line + j % COLUMNS * 64 + lane / 8 * b_deep + lane % 8 * 8);
#pragma unroll
    for (int i = 0; i < ROWS; i++) mma_sparse(sums + (i * LINES * COLUMNS + j) * 4, left[i], right, metadata[i]);
  }
}

// The same by four warps, as in multiply_warpgroup.
template <int ROWS, int LINES, int COLUMNS, int TRANSPOSED, typename Half>
FUSEC_INLINE void multiply_sparse_warpgroup(float *sums, const Half *a, int a_deep, const Half *b, int b_deep, int b_line, const Pair<Half> *metadata) {
#pragma unroll
  for (int i = 0; i < ROWS; i++, sums += LINES * COLUMNS * 4, a += 512)
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#pragma unroll
    for (int line = 0; line < LINES; line++)
      start_sparse_wgmma<Half, COLUMNS, TRANSPOSED>(sums + line * COLUMNS * 4, describe_tile(a, a_deep), describe_tile(b + line * b_line, b_deep), metadata[i].bits);
#else
    multiply_sparse<1, LINES, COLUMNS, TRANSPOSED>(sums, a + thread_index() / 32 % 4 * 128, a_deep, b, b_deep, b_line, metadata + i);
#endif
}

// As multiply_halves for one tile of rows, which the warp holds. Along b's columns, its core matrices are `b_across` elements apart.
template <int COLUMNS, int TRANSPOSED, typename Half>
FUSEC_INLINE void multiply_held(float *sums, const Pair<Half> *a, const Half *b, int b_deep, int b_across) {
  const int lane = thread_index() % 32;
  const unsigned left[] = {a[0].bits, a[1].bits, a[2].bits, a[3].bits};
  unsigned right[4];
#pragma unroll
  for (int j = 0; j < COLUMNS; j++) {
    if (j % 2 == 0) load_matrices<TRANSPOSED>(right, b + (j + lane / 16) * b_across + lane / 8 % 2 * b_deep + lane % 8 * 8);
    Half::multiply(sums + j * 4, left, right + j % 2 * 2);
  }
}

// The same by four warps, between begin_products() and await_products().
template <int COLUMNS, int TRANSPOSED, typename Half>
FUSEC_INLINE void multiply_held_warpgroup(float *sums, const Pair<Half> *a, const Half *b, int b_deep, int b_across) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const unsigned left[] = {a[0].bits, a[1].bits, a[2].bits, a[3].bits};
  start_held_wgmma<Half, COLUMNS, TRANSPOSED>(sums, left, describe_tile(b, b_deep, b_across));
#else
  multiply_held<COLUMNS, TRANSPOSED>(sums, a, b, b_deep, b_across);
#endif
}
