#include "passes/chain/ChainSchedule.h"

#include "passes/tile/Slot.h"

#include <llvm/ADT/STLExtras.h>

namespace fusec::tiling {
namespace {

constexpr int64_t longestChainStep = 128;
/// For addresses, and the values in flight.
constexpr int64_t otherChainRegisters = 32;
constexpr size_t chainRanks = 12;

/// Adds the largest parts of `e` that are worth computing ahead.
void findAhead(const Expr &e, std::vector<Expr> &perRow, std::vector<Expr> &perColumn) {
  if (e->type != Type::Float || !readsData(e) || (!isPerRow(e) && !isPerColumn(e))) {
    for (const Expr &arg : e->args)
      findAhead(arg, perRow, perColumn);
    return;
  }
  std::vector<Expr> &ahead = isPerRow(e) ? perRow : perColumn;
  if (llvm::none_of(ahead, [&](const Expr &other) { return sameExpr(other, e); }))
    ahead.push_back(e);
}

/// That a thread needs for its tiles. A warp has 16 rows, so a thread has a float of every two
/// columns, or a pair of halves of every four.
int64_t registersOf(const Chain &chain, int64_t step, int pieces) {
  int64_t held = 0, scores = std::ssize(chain.tables) * step / 2, results = 0, terms = 0;
  for (const Chain::Score &score : chain.scores) {
    held += pieces * roundUp(score.held.depth, 16) / 4;
    scores += step / 2;
  }
  for (const Chain::Output &output : chain.outputs)
    if (output.kind == Chain::Output::Kind::Product) {
      results += roundUp(chain.streamed[output.streamed].depth, 16) / 2;
      terms += pieces * step / 4;
    }
  return held + results + terms + std::max(scores, sumsApart(chain, step, pieces) ? results : 0);
}

/// While one warpgroup waits for its products, the others of its multiprocessor work on formulas.
double cyclesOf(const ChainTiling &tiling, int resident) {
  const Chain &chain = tiling.chain;
  const Coefficients &cost = coefficientsFor(tiling.target);
  double depths = 0, instructions = 0, results = 0;
  for (const Chain::Score &score : chain.scores)
    depths += static_cast<double>(tiling.depthOf(score.streamed));
  for (const Chain::Output &output : chain.outputs) {
    instructions += 1 + arithmeticCost(output.term) * cost.operation / 2;
    results += output.kind == Chain::Output::Kind::Product
                   ? static_cast<double>(tiling.depthOf(output.streamed))
                   : 0;
  }
  auto rows = static_cast<double>(16 * tiling.warps), steps = static_cast<double>(tiling.steps);
  double columns = steps * static_cast<double>(tiling.schedule.step);
  double splitting = tiling.pieces > 1 ? tiling.pieces * cost.splitPiece : 0;
  double products = rows * columns * (depths + results) *
                    static_cast<double>(pairsOf(tiling.pieces).size()) /
                    (cost.*tiling.instruction().rate * tiling.instruction().speed);
  double streamed = steps * static_cast<double>(tiling.slotElements());
  double formulas = (rows * (columns * (instructions + (results > 0 ? splitting : 0)) +
                             (depths + results) * cost.vectorAccess + steps * cost.chainStep) +
                     streamed * splitting) /
                    cost.chunkIssueRate;
  double copies = streamed * elementBytes(tiling.type) / cost.tileBytesPerCycle;
  double waits = 3 * cost.slotLatency + steps * 2 * cost.stepLatency;
  auto blocks =
      static_cast<double>(ceilDiv(chain.batches * tiling.rowTiles, tiling.target.processors));
  double busy = std::max({products, formulas, copies});
  return blocks * (busy + (products + formulas + copies - busy + waits) /
                              std::min<double>(resident, blocks));
}

} // namespace

std::optional<Chain> chainOf(const PartSchedule &part, const Dataflow &dataflow) {
  std::vector<const Stage *> outputs;
  for (const StageSchedule &stage : part.stages)
    if (stage.ownership != Ownership::Recomputed)
      outputs.push_back(dataflow[dataflow.ids.at(stage.name)].stage);
  llvm::sort(outputs);
  return Chain::of(outputs, dataflow, [&](const std::string &name) {
    return std::ranges::count(part.stages, name, &StageSchedule::name) > 0;
  });
}

int piecesInChains(const Target &target) {
  if (isHalf(operandType(target.precision)))
    return 1;
  // Two pieces have 16 bits, and tf32 has 11.
  return !findInstruction(target, 4) ? 0 : target.precision == Precision::F32 ? piecesOfFloat : 2;
}

ChainTiling::ChainTiling(const Chain &chain, const PartSchedule &part, const Target &target)
    : chain(chain), schedule(*part.chain), target(targetFor(chain.origin, target)),
      type(operandType(this->target.precision)), pieces(piecesInChains(this->target)),
      warps(part.threads / warpSize), rowTiles(ceilDiv(chain.rows, 16 * warps)),
      steps(ceilDiv(chain.columns, schedule.step)) {
  for (const Chain::Output &output : chain.outputs)
    findAhead(output.term, perRow, perColumn);
  while (!perColumn.empty() && sharedBytes() > target.sharedBytes)
    perColumn.pop_back();
}

int64_t ChainTiling::startOf(size_t factor) const {
  return factor == 0 ? 0 : startOf(factor - 1) + depthOf(factor - 1) * schedule.step;
}

int64_t ChainTiling::ringBytes() const {
  return 4 * barrierWords + schedule.slots * slotElements() * elementBytes(type);
}

const char *ChainTiling::whyIllegal() const {
  if (!hasTiles(target) || pieces == 0)
    return "a chain needs sm_90, or bf16 or f16 on sm_80 or newer";
  if (const char *missing =
          whyNoInstruction(target, schedule.warpgroups || pieces > 1 ? 4 : 1, true))
    return missing;
  if (schedule.warpgroups && warps % 4 != 0)
    return "a warpgroup has four warps";
  if (schedule.step % 16 != 0 ||
      schedule.step > (pieces == piecesOfFloat ? mostTermsApart : longestChainStep) ||
      registersOf(chain, schedule.step, pieces) > mostThreadRegisters)
    return "a step has a multiple of 16 columns, whose tiles fit in a thread's registers";
  if (schedule.slots < std::min<int64_t>(steps, pieces > 1 ? 1 : 2) || schedule.slots > mostSlots ||
      sharedBytes() > target.sharedBytes)
    return "a loop over halves needs two slots or more, and all must fit in shared memory";
  for (const Chain::Factor &factor : chain.streamed)
    if (const Layout &layout = factor.tensor.layout;
        factor.tensor.type != type || layout.slabs > 1 ||
        !sameExpr(factor.indices[layout.vector], Chain::column))
      return "a streamed factor must be stored in the products' type, with its vectors along the "
             "loop";
  return nullptr;
}

bool fitsRegisters(const Chain &chain, const Target &target) {
  return registersOf(chain, 32, piecesInChains(targetFor(chain.origin, target))) +
             otherChainRegisters <=
         mostThreadRegisters;
}

int scheduleChain(PartSchedule &part, const Dataflow &dataflow, const Target &target, int rank) {
  std::optional<Chain> chain = chainOf(part, dataflow);
  if (!chain)
    fail("internal error: '{}' is no chain", part.stages.back().name);
  bool warpgroups = findInstruction(targetFor(chain->origin, target), 4) != nullptr;
  int pieces = piecesInChains(targetFor(chain->origin, target));
  std::multimap<double, PartSchedule> ranked;
  const char *reason = "";
  for (int warps : {2, 4, 8})
    for (int64_t step = 16; step <= longestChainStep; step += 16) {
      int64_t steps = ceilDiv(chain->columns, step);
      part.threads = warps * warpSize;
      part.resident =
          static_cast<int>(registersPerProcessor / part.threads /
                           roundUp(registersOf(*chain, step, pieces) + otherChainRegisters, 8));
      if (part.resident == 0 || step != roundUp(ceilDiv(chain->columns, steps), 16))
        continue;
      // A slot of floats is free as soon as they are split.
      part.chain = {warpgroups, step,
                    static_cast<int>(std::min<int64_t>(steps, pieces > 1 ? 1 : 3))};
      ChainTiling tiling(*chain, part, target);
      if (const char *illegal = tiling.whyIllegal()) {
        reason = illegal;
        continue;
      }
      part.resident = static_cast<int>(std::clamp<int64_t>(
          target.sharedBytes / (tiling.sharedBytes() + 1024), 1, std::min(part.resident, 8)));
      double cycles = cyclesOf(tiling, part.resident);
      part.cycles = static_cast<int64_t>(cycles);
      ranked.emplace(cycles, part);
    }
  if (ranked.empty())
    fail("'{}' has no schedule as a chain: {}", part.stages.back().name, reason);
  int count = static_cast<int>(std::min(ranked.size(), chainRanks));
  part = std::next(ranked.begin(), std::min(rank, count - 1))->second;
  return count;
}

} // namespace fusec::tiling
