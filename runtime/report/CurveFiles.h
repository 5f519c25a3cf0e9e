// A run's curves in their files, kept up to date at a cost that is linear in the run's length.
#pragma once

#include "runtime/device/Timing.h"
#include "runtime/report/Curves.h"

namespace fusec {

class CurveFiles {
public:
  /// A path is empty if that file is not wanted.
  CurveFiles(std::string csvPath, std::string htmlPath, std::string title, std::string subtitle);

  /// Takes back the rows up to `lastStep` from the CSV file, if there is one.
  void resume(int64_t lastStep);
  /// See Curves::add().
  void add(const EpochResult &epoch, int64_t lastStep, const Figures &figures);
  /// During a run. With `wholly`, the CSV file gets every row now.
  void update(bool wholly);
  /// At its end, which is also the only time that a pipe is written to.
  void finish();

private:
  void writeCsv();
  void writePage();

  std::string csvPath, htmlPath, title, subtitle;
  Curves curves;
  std::pair<size_t, size_t> written; ///< The extent of the CSV file.
  Stopwatch sinceCsv, sincePage;
  double pageSeconds = 0; ///< That the last one took.
};

} // namespace fusec
