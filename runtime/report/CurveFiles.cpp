#include "runtime/report/CurveFiles.h"

#include "runtime/files/Files.h"

#include <filesystem>

namespace fusec {

static bool canBeRewritten(const std::string &path) {
  return !std::filesystem::exists(path) || std::filesystem::is_regular_file(path);
}

CurveFiles::CurveFiles(std::string csvPath, std::string htmlPath, std::string title,
                       std::string subtitle)
    : csvPath(std::move(csvPath)), htmlPath(std::move(htmlPath)), title(std::move(title)),
      subtitle(std::move(subtitle)) {}

void CurveFiles::resume(int64_t lastStep) {
  if (std::filesystem::is_regular_file(csvPath))
    curves.resume(csvPath, lastStep);
}

void CurveFiles::add(const EpochResult &epoch, int64_t lastStep, const Figures &figures) {
  if (!csvPath.empty() || !htmlPath.empty())
    curves.add(epoch, lastStep, figures);
}

void CurveFiles::writeCsv() {
  auto [columns, rows] = written;
  if (columns == curves.extent().first && rows > 0 && std::filesystem::is_regular_file(csvPath))
    appendToFile(csvPath, curves.csv(rows));
  else
    writeFile(csvPath, curves.csv());
  written = curves.extent();
  sinceCsv = Stopwatch();
}

void CurveFiles::writePage() {
  Stopwatch watch;
  writeFile(htmlPath, curves.page(title, subtitle));
  pageSeconds = watch.seconds();
  sincePage = Stopwatch();
}

void CurveFiles::update(bool wholly) {
  constexpr double mostShare = 0.02; // Of the run's time, for a page that is drawn anew each time.
  if (!csvPath.empty() && (wholly || sinceCsv.seconds() > 1) && canBeRewritten(csvPath))
    writeCsv();
  if (!htmlPath.empty() && sincePage.seconds() > std::max(1.0, pageSeconds / mostShare) &&
      canBeRewritten(htmlPath))
    writePage();
}

void CurveFiles::finish() {
  if (!csvPath.empty())
    writeCsv();
  if (!htmlPath.empty())
    writePage();
}

} // namespace fusec
