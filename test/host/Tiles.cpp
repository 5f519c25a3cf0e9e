// The ring of slots and the products that read it. Whatever is asynchronous takes effect as early
// and as late as it may: a copy spoils its place at once and arrives when it is awaited, and wgmma
// claims its operands at once and reads them when it is awaited.
#include "test/host/Hardware.h"
#include "test/host/Machine.h"

#include <llvm/ADT/APFloat.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace fusec::host {
namespace {

constexpr int rowWords = 4; ///< Of a core matrix of halves, and of a copy.
/// So that a descriptor which leaves out the base is wrong.
constexpr unsigned sharedBase = 1024;

uint16_t bitsAt(float word, int half) { return std::bit_cast<uint32_t>(word) >> 16 * half; }

float fromF16(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31 ? (fraction == 0 ? INFINITY : NAN)
                              : std::ldexp(static_cast<float>(fraction + (exponent > 0 ? 1024 : 0)),
                                           std::max(exponent, 1) - 25);
  return bits >> 15 != 0 ? -size : size;
}

uint16_t toF16(float x) {
  llvm::APFloat value(x);
  bool losesBits = false;
  value.convert(llvm::APFloat::IEEEhalf(), llvm::APFloat::rmNearestTiesToEven, &losesBits);
  return value.bitcastToAPInt().getZExtValue();
}

float fromHalf(uint16_t bits, bool isF16) {
  return isF16 ? fromF16(bits) : std::bit_cast<float>(uint32_t{bits} << 16);
}

float halfAt(float word, int half, bool isF16) { return fromHalf(bitsAt(word, half), isF16); }

/// The machine keeps track of memory by words.
const float *wordAt(const void *address) { return static_cast<const float *>(address); }
float *wordAt(void *address) { return static_cast<float *>(address); }

uint16_t toHalf(float x, bool isF16) {
  if (isF16)
    return toF16(x);
  auto bits = std::bit_cast<uint32_t>(x);
  return std::isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/// PTX's matrix descriptor: three fields of 14 bits, in units of 16 bytes, and the swizzle's two.
struct Descriptor {
  static constexpr uint64_t swizzleOf32Bytes = 3ULL << 62;

  explicit Descriptor(uint64_t bits)
      : start(static_cast<int64_t>(bits & 0x3fff) * rowWords - sharedBase / 4),
        leading(static_cast<int64_t>(bits >> 16 & 0x3fff) * rowWords),
        stride(static_cast<int64_t>(bits >> 32 & 0x3fff) * rowWords),
        others(bits & ~0x3fff3fff3fffULL) {}

  /// The first word of a row of the core matrix that holds (across, term).
  [[nodiscard]] int64_t rowOf(int across, int term, bool transposed) const {
    if (others == swizzleOf32Bytes) { // Bit 7 of an address flips bit 4.
      int64_t word = start + across / 8 * stride + (across % 8 * 2 + term / 8) * rowWords;
      return word ^ (word / 32 % 2 * rowWords);
    }
    return start + across / 8 * stride + term / 8 * leading +
           (transposed ? term : across) % 8 * rowWords;
  }

  int64_t start, leading, stride;
  uint64_t others;
};

/// With the selector 0, lanes 4g and 4g + 1 have that of rows g and g + 8.
Metadata shareMetadata(Machine &machine, unsigned own) {
  auto word = std::bit_cast<float>(own);
  const Warp::Operands &lanes = machine.exchange("a sparse product", {&word, 1});
  int first = machine.thread->index % warpSize / 4 * 4;
  Metadata words{std::bit_cast<uint32_t>(lanes[first][0]),
                 std::bit_cast<uint32_t>(lanes[first + 1][0])};
  for (uint32_t bits : words)
    for (int four = 0; four < 8; ++four, bits >>= 4)
      if (bits % 4 >= bits / 4 % 4)
        machine.fault("has metadata whose two places among four terms do not ascend");
  return words;
}

/// Of row g + 8 * `half` of the left operand, and a column.
double dot(const Terms &row, const Terms &column, int half,
           const std::optional<Metadata> &metadata) {
  double sum = 0;
  for (int k = 0; k < 16; ++k)
    sum += double{row[k]} *
           column[metadata ? k / 2 * 4 + ((*metadata)[k / 8] >> (16 * half + k % 8 * 2)) % 4 : k];
  return sum;
}

/// Tensor cores round their sums toward zero.
float cutToFloat(double x) {
  constexpr uint64_t beyondFloat = (uint64_t{1} << 29) - 1;
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(x) & ~beyondFloat));
}

const Warp::Operands &shareRegisters(Machine &machine, const char *operation, const unsigned *own) {
  std::array<float, 4> words{};
  std::memcpy(words.data(), own, sizeof words);
  return machine.exchange(operation, words);
}

/// Lane 4g + t has terms 2t and 2t + 1 of rows g and g + 8, and then 8 terms further.
Rows heldRows(Machine &machine, const unsigned *a, bool isF16) {
  const Warp::Operands &lanes = shareRegisters(machine, "a product from registers", a);
  Rows rows{};
  for (int half = 0; half < 2; ++half)
    for (int k = 0; k < 16; ++k)
      rows[half][k] =
          halfAt(lanes[machine.thread->index % warpSize / 4 * 4 + k % 8 / 2][k / 8 * 2 + half],
                 k % 2, isF16);
  return rows;
}

} // namespace

SlotRow &Machine::slotRow(int64_t word) {
  Block &block = *thread->block;
  if (word < 0 || word % rowWords != 0 || word + rowWords > std::ssize(block.sharedHistory))
    fault(formatted("needs 16 aligned bytes of shared memory, not those at float {}", word));
  block.slotRows.resize(block.sharedHistory.size() / rowWords);
  return block.slotRows[word / rowWords];
}

const float *Machine::readSlot(int64_t word) {
  if (slotRow(word).arriving)
    fault(formatted("reads float {} of shared memory before its copy is awaited", word));
  return reinterpret_cast<const float *>(thread->block->shared.begin) + word;
}

const float *Machine::loadFromSlot(int64_t word) {
  slotRow(word).loader = thread;
  slotRow(word).fences = thread->proxyFences;
  return readSlot(word);
}

void Machine::writeSlot(int64_t word) {
  if (const SlotRow &row = slotRow(word); row.arriving || row.readers > 0)
    fault(formatted("writes float {} of shared memory while {}", word,
                    row.arriving ? "a copy is under way" : "wgmma may still read it"));
}

void Machine::requireFences(const float *to, int count) {
  for (int i = 0; i < count; i += rowWords)
    if (const SlotRow &row = slotRow(thread->block->shared.indexOf(to + i));
        row.loader && row.loader->proxyFences == row.fences)
      fault("copies in bulk over what a thread has loaded, with no finish_reading() in between");
}

void Machine::copyToSlot(float *to, const float *from, int count, std::vector<Transfer> &copies) {
  if (from) {
    checkAligned(from, rowWords);
    access(from, count * sizeof(float), false);
  }
  for (int i = 0; i < count; ++i) {
    if (int64_t word = thread->block->shared.indexOf(to + i); i % rowWords == 0) {
      SlotRow &row = slotRow(word);
      if (row.arriving || row.readers > 0)
        fault(formatted("copies to float {} of shared memory while {}", word,
                        row.arriving ? "another copy is under way" : "wgmma may still read it"));
      row.arriving = true;
    }
    to[i] = std::bit_cast<float>(0x7fc07fc0U); // NaN in every type.
    copies.push_back({to + i, from ? from[i] : 0});
  }
}

void Machine::openBarrier(float *address, int count) {
  checkAligned(address, 2);
  access(address, 2 * sizeof(float), true);
  thread->block->barriers[thread->block->shared.indexOf(address)] = {count, now()};
}

Barrier &Machine::barrierAt(const float *address) {
  auto found = thread->block->barriers.find(thread->block->shared.indexOf(address));
  if (found == thread->block->barriers.end() || !isOver(found->second.opened))
    fault("uses a barrier that was not opened before the block's last");
  return found->second;
}

void Machine::arrive(Barrier &barrier) {
  if (++barrier.arrivals < barrier.count)
    return;
  barrier.arrivals = 0;
  ++barrier.phase;
  barrier.complete.insert(barrier.complete.end(), barrier.copies.begin(), barrier.copies.end());
  barrier.copies.clear();
  ready.insert(ready.end(), barrier.waiting.rbegin(), barrier.waiting.rend());
  if (!std::exchange(barrier.waiting, {}).empty()) { // They get ahead as far as they can.
    ready.insert(ready.begin(), thread);
    suspend("its turn");
  }
}

void Machine::awaitBarrier(Barrier &barrier, int parity) {
  while (barrier.phase % 2 == parity) {
    barrier.waiting.push_back(thread);
    suspend("a slot's barrier");
  }
  for (const Transfer &copy : std::exchange(barrier.complete, {})) {
    *copy.to = copy.value;
    slotRow(thread->block->shared.indexOf(copy.to) & -rowWords).arriving = false;
  }
}

/// Lane 4g + t of warp w has rows 16w + g and 16w + g + 8, and columns 2t and 2t + 1 of every 8.
void Machine::playWgmma(const Wgmma &product, bool starts) {
  Descriptor a(product.a), b(product.b);
  if (uint64_t expected = product.isTf32 ? Descriptor::swizzleOf32Bytes : 0;
      a.others != expected || b.others != expected)
    fault("gives wgmma a descriptor with another swizzle or stray bits");
  auto read = [&](const Descriptor &of, int across, bool transposed, int terms) {
    Terms values{};
    for (int term = 0; term < terms;
         term += product.isTf32 ? 2 : 1) { // A float is two halves wide.
      int64_t word = of.rowOf(across, term, transposed);
      int within = (transposed ? across : term) % 8;
      float bits = readSlot(word)[within / 2];
      values[term] = product.isTf32 ? cutToTf32(bits) : halfAt(bits, within % 2, product.isF16);
      slotRow(word).readers += starts ? 1 : -1;
    }
    return values;
  };
  int lane = thread->index % warpSize, row = thread->index / warpSize % 4 * 16 + lane / 4;
  Rows rows =
      product.held ? *product.held : Rows{read(a, row, false, 16), read(a, row + 8, false, 16)};
  for (int i = 0; i < 2 * product.columns; ++i) {
    Terms column =
        read(b, i / 2 * 8 + lane % 4 * 2 + i % 2, product.transposed, product.metadata ? 32 : 16);
    for (int half = 0; half < 2 && !starts; ++half) {
      float &sum = product.sums[i / 2 * 4 + half * 2 + i % 2];
      sum = cutToFloat(sum + dot(rows[half], column, half, product.metadata));
    }
  }
}

int warp_index() { return Machine::running->thread->index / warpSize; }
float unpackHalf(unsigned pair, int half, bool isF16) { return fromHalf(pair >> 16 * half, isF16); }

unsigned packHalves(float low, float high, bool isF16) {
  return toHalf(low, isF16) | unsigned{toHalf(high, isF16)} << 16;
}

unsigned shared_address(const void *pointer) {
  return sharedBase + 4 * static_cast<unsigned>(MACHINE.thread->block->shared.indexOf(pointer));
}

float loadHalf(const void *from, bool isF16) {
  uint16_t bits = 0;
  MACHINE.access(from, sizeof bits, false);
  std::memcpy(&bits, from, sizeof bits);
  return fromHalf(bits, isF16);
}

void storeHalves(void *to, const float *from, int count, bool isF16) {
  Machine &machine = MACHINE;
  if (count > 1)
    machine.checkAligned(wordAt(to), count / 2);
  for (int i = 0; i < count; ++i)
    storeBytes(static_cast<uint16_t *>(to) + i, 2, toHalf(from[i], isF16));
}

void storeBytes(void *to, int count, unsigned bits) {
  // The history is kept by words, and other threads may have the rest.
  if (reinterpret_cast<uintptr_t>(to) % sizeof(float) == 0)
    MACHINE.access(to, sizeof(float), true);
  std::memcpy(to, &bits, count);
}

void load_signs_if(float *to, const void *signs, int vector, bool wanted) {
  const uint16_t *from = static_cast<const uint16_t *>(signs) + vector;
  if (wanted)
    MACHINE.access(from, sizeof *from, false);
  *to = std::bit_cast<float>(wanted ? uint32_t{*from} : 0);
}

void store_bits(void *to, unsigned bits) { storeBytes(static_cast<uint16_t *>(to), 2, bits); }

unsigned load_bits(const void *from) {
  Machine &machine = MACHINE;
  machine.checkAligned(wordAt(from), 1);
  int64_t word = machine.thread->block->shared.indexOf(from);
  return std::bit_cast<unsigned>(machine.loadFromSlot(word & -rowWords)[word % rowWords]);
}

void loadWords(void *to, const void *from, int count, bool wanted) {
  std::memset(to, 0, count * sizeof(float));
  if (!wanted)
    return;
  Machine &machine = MACHINE;
  machine.checkAligned(wordAt(from), count);
  machine.access(from, count * sizeof(float), false);
  std::memcpy(to, from, count * sizeof(float));
}

void open_barrier(long long *barrier, int count) { MACHINE.openBarrier(wordAt(barrier), count); }

void await_barrier(long long *barrier, int parity) {
  Machine &machine = MACHINE;
  machine.awaitBarrier(machine.barrierAt(wordAt(barrier)), parity);
}

void arrive_at_barrier(long long *barrier) {
  Machine &machine = MACHINE;
  machine.arrive(machine.barrierAt(wordAt(barrier)));
}

void finish_reading() { ++MACHINE.thread->proxyFences; }

void copy_or_clear(void *to, const void *from, bool wanted) {
  Machine &machine = MACHINE;
  machine.copyToSlot(wordAt(to), wanted ? wordAt(from) : nullptr, rowWords,
                     machine.thread->slotCopies);
}

void copyFirstBytes(void *to, const void *from, int bytes) {
  copy_or_clear(to, from, bytes > 0);
  std::span<Transfer> words = std::span(MACHINE.thread->slotCopies).last(rowWords);
  for (int byte = std::max(bytes, 0); byte < 4 * rowWords; ++byte)
    std::as_writable_bytes(std::span(&words[byte / 4].value, 1))[byte % 4] = {};
}

/// Other threads copy to the same row, so only the NaN shows that it has not arrived.
void copy_float_or_clear(void *to, const float *from, bool wanted) {
  Machine &machine = MACHINE;
  machine.writeSlot(machine.thread->block->shared.indexOf(to) & -rowWords);
  if (wanted)
    machine.access(from, sizeof(float), false);
  *wordAt(to) = NAN;
  machine.thread->slotCopies.push_back({wordAt(to), wanted ? *from : 0});
}

void load_float_from_slot(float *to, const void *from) {
  Machine &machine = MACHINE;
  int64_t word = machine.thread->block->shared.indexOf(from);
  *to = machine.readSlot(word & -rowWords)[word % rowWords];
}

void arrive_after_copies(long long *address) {
  Machine &machine = MACHINE;
  Barrier &barrier = machine.barrierAt(wordAt(address));
  std::vector<Transfer> own = std::exchange(machine.thread->slotCopies, {});
  barrier.copies.insert(barrier.copies.end(), own.begin(), own.end());
  machine.arrive(barrier);
}

void copyToSlot(void *to, const void *from, int words, long long *barrier) {
  Machine &machine = MACHINE;
  machine.requireFences(wordAt(to), words);
  machine.copyToSlot(wordAt(to), wordAt(from), words, machine.barrierAt(wordAt(barrier)).copies);
}

void loadMatrices(unsigned *to, const void *row, bool transposed) {
  Machine &machine = MACHINE;
  auto own = static_cast<float>(machine.thread->block->shared.indexOf(row));
  const Warp::Operands &rows = machine.exchange("a load of matrices", {&own, 1});
  int lane = machine.thread->index % warpSize;
  for (int matrix = 0; matrix < 4; ++matrix) {
    to[matrix] = 0;
    for (int half = 0; half < 2; ++half) {
      int line = lane / 4, within = lane % 4 * 2 + half;
      if (transposed)
        std::swap(line, within);
      const float *words = machine.loadFromSlot(static_cast<int64_t>(rows[matrix * 8 + line][0]));
      to[matrix] |= uint32_t{bitsAt(words[within / 2], within % 2)} << 16 * half;
    }
  }
}

unsigned transposeMatrix(unsigned pair) {
  Machine &machine = MACHINE;
  auto own = std::bit_cast<float>(pair);
  const Warp::Operands &lanes = machine.exchange("a transposition of halves", {&own, 1});
  int lane = machine.thread->index % warpSize, column = lane / 4;
  auto element = [&](int row) { return bitsAt(lanes[row * 4 + column / 2][0], column % 2); };
  return element(lane % 4 * 2) | unsigned{element(lane % 4 * 2 + 1)} << 16;
}

void loadVector(float *to, const float *from, int count) {
  Machine &machine = MACHINE;
  machine.checkAligned(from, count);
  if (const Region &shared = machine.thread->block->shared; shared.holds(from))
    machine.loadFromSlot(shared.indexOf(from) & -rowWords);
  else
    machine.access(from, count * sizeof(float), false);
  std::copy_n(from, count, to);
}

/// Lane 4g + t has terms 2t and 2t + 1 of a[g], a[g+8] and b[][g], and then 8 terms further.
void multiplyPairs(float *sums, const unsigned *a, const unsigned *b, bool isF16) {
  Machine &machine = MACHINE;
  std::array<float, 6> own{};
  for (int i = 0; i < 6; ++i)
    own[i] = std::bit_cast<float>(i < 4 ? a[i] : b[i - 4]);
  const Warp::Operands &lanes = machine.exchange("a product of pairs", own);
  int lane = machine.thread->index % warpSize;
  for (int i = 0; i < 4; ++i) {
    double sum = sums[i];
    for (int k = 0; k < 16; ++k)
      sum += double{halfAt(lanes[lane / 4 * 4 + k % 8 / 2][k / 8 * 2 + i / 2], k % 2, isF16)} *
             halfAt(lanes[(lane % 4 * 2 + i % 2) * 4 + k % 8 / 2][4 + k / 8], k % 2, isF16);
    sums[i] = static_cast<float>(sum);
  }
}

/// The right operand has a register for every 8 terms.
void multiplySparse(float *sums, const unsigned *a, const unsigned *b, unsigned metadata,
                    bool isF16) {
  Machine &machine = MACHINE;
  Metadata places = shareMetadata(machine, metadata);
  Rows rows = heldRows(machine, a, isF16);
  const Warp::Operands &lanes = shareRegisters(machine, "a sparse product's columns", b);
  for (int i = 0; i < 4; ++i) {
    Terms column{};
    for (int k = 0; k < 32; ++k)
      column[k] = halfAt(lanes[(machine.thread->index % 4 * 2 + i % 2) * 4 + k % 8 / 2][k / 8],
                         k % 2, isF16);
    sums[i] = static_cast<float>(sums[i] + dot(rows[i / 2], column, i / 2, places));
  }
}

void beginProducts(float *sums, int count) {
  ++MACHINE.thread->proxyFences;
  MACHINE.thread->heldSums.assign(sums, sums + count);
  std::fill_n(sums, count, NAN);
}

static void start(Machine &machine, const Wgmma &product) {
  if (machine.thread->heldSums.empty())
    machine.fault("starts wgmma before begin_products()");
  machine.playWgmma(machine.thread->products.emplace_back(product), true);
}

void startWgmma(float *sums, int columns, bool transposed, unsigned long long a,
                unsigned long long b, bool isF16) {
  start(MACHINE, {sums, columns, transposed, a, b, isF16});
}

void startFloatWgmma(float *sums, int columns, unsigned long long a, unsigned long long b) {
  start(MACHINE, {sums, columns, false, a, b, false, {}, {}, true});
}

void loadFromSlot(void *to, const void *from) {
  Machine &machine = MACHINE;
  std::memcpy(to, machine.readSlot(machine.thread->block->shared.indexOf(from)),
              rowWords * sizeof(float));
}

void storeInSlot(void *to, const void *from) {
  Machine &machine = MACHINE;
  machine.writeSlot(machine.thread->block->shared.indexOf(to));
  std::memcpy(to, from, rowWords * sizeof(float));
}

void transposeFloats(float *tile, int count) {
  Machine &machine = MACHINE;
  int64_t start = machine.thread->block->shared.indexOf(tile);
  int lane = machine.thread->index % warpSize;
  for (int first = machine.thread->index / warpSize * 64; first < count; first += 4 * 64) {
    std::array<float, 2> own{};
    for (int half : {0, 1}) {
      int word = first + half * warpSize + lane;
      machine.writeSlot(start + word - word % rowWords);
      own[half] = tile[word];
    }
    const Warp::Operands &lanes = machine.exchange("a transposition", own);
    for (int half : {0, 1}) {
      int row = lane / 4, term = half * 4 + lane % 4;
      tile[first + row * 8 + (term ^ row / 4 * 4)] = lanes[term % 4 * 8 + row][half];
    }
  }
}

void startHeldWgmma(float *sums, int columns, bool transposed, const unsigned *a,
                    unsigned long long b, bool isF16) {
  Machine &machine = MACHINE;
  start(machine, {sums, columns, transposed, 0, b, isF16, heldRows(machine, a, isF16)});
}

void startSparseWgmma(float *sums, int columns, bool transposed, unsigned long long a,
                      unsigned long long b, unsigned metadata, bool isF16) {
  Machine &machine = MACHINE;
  start(machine, {sums, columns, transposed, a, b, isF16, {}, shareMetadata(machine, metadata)});
}

void awaitProducts(float *sums) {
  Machine &machine = MACHINE;
  std::ranges::copy(std::exchange(machine.thread->heldSums, {}), sums);
  for (const Wgmma &product : std::exchange(machine.thread->products, {}))
    machine.playWgmma(product, false);
}

} // namespace fusec::host
