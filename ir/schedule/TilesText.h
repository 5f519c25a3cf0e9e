// The text of a tiled part, within that of a schedule.
#pragma once

#include "ir/schedule/Tiles.h"
#include "ir/support/SettingsText.h"

namespace fusec {

std::string printTiledPart(const TiledPart &part);

class TilesParser : protected SettingsParser {
protected:
  using SettingsParser::SettingsParser;

  /// What follows the word `tiled`.
  TiledPart tiledPart(const Location &at);

private:
  void product(ProductSchedule &product);
  void threads(ThreadSchedule &threads);
  void sizes(TileSizes &sizes);
  bool size2D(std::string_view key, Size2D &size);
};

} // namespace fusec
