// A study as tables, plots and a page. None of these needs a device.
#pragma once

#include "runtime/report/Page.h"
#include "runtime/study/Study.h"

namespace fusec::bench {

using namespace page;

Table runsTable(const Study &study);
Table kernelsTable(const Study &study, const Run &run);
Table accuracyTable(const Study &study);
Table peersTable(const Study &study);
Table tritonTable(const Study &study);
/// Geometric means and worst cases over all configurations.
Table summaryTable(const Study &study);
/// "6.21", in parentheses if it is within the noise of 1; "-" for none.
std::string formatSpeedUp(const std::optional<Interval> &speedUp);

std::string renderCsv(const Study &study);
std::string renderPage(const Study &study);

// Each plot is an <svg> element, which is also a file of its own; or "" if there is nothing to
// show.

std::string speedUpPlot(const Study &study);
/// For each configuration, the most fused plan's speed-up over a system's.
std::string speedUpGrid(const Study &study, const std::string &over);
std::string scalingPlot(const Study &study, bool byBatch);
std::string timelinePlot(const Study &study);
std::string rooflinePlot(const Study &study);

} // namespace fusec::bench
