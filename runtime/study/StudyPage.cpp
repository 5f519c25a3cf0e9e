// The study as one HTML file.
#include "runtime/study/Render.h"

namespace fusec::bench {

std::string renderPage(const Study &study) {
  std::string speedUps = speedUpPlot(study) + speedUpGrid(study, "none"), kernels;
  for (const std::string &peer : distinct(study.peers, &Run::system))
    speedUps += speedUpGrid(study, peer);
  for (const Run &run : study.runs)
    if (Table table = kernelsTable(study, run); run.ok())
      kernels += formatted("<details><summary>{}</summary>{}</details>\n", escape(table.title),
                           tableBody(table));

  std::string body =
      paragraph(formatted("{}, {}. Data: {}.", study.device, study.precision, study.data));
  body += section(summaryTable(study));
  body += section("Speed-ups", speedUps,
                  "Medians over rounds in which the plans take turns. Black lines are 95% "
                  "confidence intervals, and a speed-up in parentheses is within the noise.");
  body += section("Scaling", scalingPlot(study, true) + scalingPlot(study, false));
  body += section("Timelines", timelinePlot(study),
                  "A step's time differs from the sum: there are gaps between kernels, and on "
                  "some GPUs they overlap.");
  body +=
      section("Roofline", rooflinePlot(study),
              "The ceilings were measured on this device. Operations and bytes are the "
              "compiler's counts; a buffer counts once if it is read and once if it is written.");
  for (const Table &table :
       {accuracyTable(study), tritonTable(study), peersTable(study), runsTable(study)})
    body += section(table);
  body += section("Time per kernel", kernels, "Timed by " + study.kernelTimer + ".");
  return document("Fusion study of " + study.model, body);
}

} // namespace fusec::bench
