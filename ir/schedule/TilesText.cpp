#include "ir/schedule/TilesText.h"

#include <llvm/ADT/StringExtras.h>

namespace fusec {
namespace {

std::string printSizes(const TileSizes &sizes) {
  std::vector<std::string> words;
  for (int axis = 0; axis < tileAxisCount; ++axis)
    if (sizes[axis] != 1)
      words.push_back(formatted("{}={}", tileAxisNames[axis], sizes[axis]));
  return "[" + llvm::join(words, ", ") + "]";
}

} // namespace

std::string printTiles(const TileSchedule &tiles) {
  const auto &[lanes, patch, unroll, chunk, interleaved, earlyLookups, earlyFetches] =
      tiles.threads;
  const ProductSchedule &product = tiles.product;
  std::string text;
  if (!product.stage.empty())
    text += formatted(
        "    multiply {}{}{}{} unit={} units={} slots={} splits={} blocks={}{}{}{};\n",
        product.stage, product.warpgroups ? " warpgroups" : "",
        product.gathersTaps ? " gather_taps" : "", product.sparse ? " sparse" : "",
        printSizes(product.perUnit), printSizes(product.units), product.slots, product.splits,
        product.blocks,
        product.run != Size2D{1, 1} ? formatted(" run=[{}, {}]", product.run[0], product.run[1])
                                    : "",
        product.prologue.empty() ? "" : " prologue=" + product.prologue,
        product.passedOver > 0 ? formatted(" passed_over={}", product.passedOver) : "");
  text += formatted("    chunks lanes={} patch=[{}, {}] unroll=[{}, {}] size=[{}, {}]{}{}{};\n",
                    lanes, patch[0], patch[1], unroll[0], unroll[1], chunk[0], chunk[1],
                    interleaved ? " interleaved" : "", earlyLookups ? " early_lookups" : "",
                    earlyFetches ? " early_fetches" : "");
  return text;
}

void TilesParser::product(ProductSchedule &product) {
  product.stage = reader.name();
  while (!reader.accept(";"))
    if (acceptKey("unit"))
      sizes(product.perUnit);
    else if (acceptKey("units"))
      sizes(product.units);
    else if (acceptKey("prologue"))
      product.prologue = reader.name();
    else if (!flag("warpgroups", product.warpgroups) && !flag("gather_taps", product.gathersTaps) &&
             !flag("sparse", product.sparse) && !setting("passed_over", product.passedOver) &&
             !setting("slots", product.slots) && !setting("splits", product.splits) &&
             !setting("blocks", product.blocks) && !size2D("run", product.run))
      reader.failExpecting("'warpgroups', 'gather_taps', 'sparse', 'unit', 'units', 'slots', "
                           "'splits', 'blocks', 'run', 'prologue', 'passed_over' or ';'");
}

void TilesParser::threads(ThreadSchedule &threads) {
  while (!reader.accept(";"))
    if (!setting("lanes", threads.lanes) && !size2D("patch", threads.patch) &&
        !size2D("unroll", threads.unroll) && !size2D("size", threads.chunk) &&
        !flag("interleaved", threads.interleaved) && !flag("early_lookups", threads.earlyLookups) &&
        !flag("early_fetches", threads.earlyFetches))
      reader.failExpecting("'lanes', 'patch', 'unroll', 'size', 'interleaved', 'early_lookups', "
                           "'early_fetches' or ';'");
}

void TilesParser::chain(ChainSchedule &chain) {
  while (!reader.accept(";"))
    if (!flag("warpgroups", chain.warpgroups) && !setting("step", chain.step) &&
        !setting("slots", chain.slots))
      reader.failExpecting("'warpgroups', 'step', 'slots' or ';'");
}

void TilesParser::sizes(TileSizes &sizes) {
  list("[", "]", [&] {
    for (int axis = 0; axis < tileAxisCount; ++axis)
      if (setting(tileAxisNames[axis], sizes[axis]))
        return;
    failExpectingOneOf(tileAxisNames);
  });
}

bool TilesParser::size2D(std::string_view key, Size2D &size) {
  if (!acceptKey(key))
    return false;
  reader.expect("[");
  size[0] = reader.integer();
  reader.expect(",");
  size[1] = reader.integer();
  reader.expect("]");
  return true;
}

} // namespace fusec
