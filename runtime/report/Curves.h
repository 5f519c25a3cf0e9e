// The course of a run, step by step: as CSV and as a page of plots.
#pragma once

#include "runtime/train/Trainer.h"

namespace fusec {

/// An epoch's figures by the names that reports give them: "validation_loss", "test_accuracy"...
using Figures = std::vector<std::pair<std::string, double>>;
Figures figuresOf(const std::string &split, const Evaluation &evaluation);

class Curves {
public:
  /// Takes back the rows up to `lastStep` of what csv() wrote before a run was interrupted.
  void resume(const std::string &path, int64_t lastStep);
  /// The figures go beside the last of the epoch's steps, which is `lastStep`.
  void add(const EpochResult &epoch, int64_t lastStep, const Figures &figures);

  /// The rows from `first` on, after the header if that is 0.
  [[nodiscard]] std::string csv(size_t first = 0) const;
  /// The numbers of columns and rows.
  [[nodiscard]] std::pair<size_t, size_t> extent() const { return {columns.size(), rows.size()}; }
  [[nodiscard]] std::string page(const std::string &title, const std::string &subtitle) const;

private:
  size_t columnOf(const std::string &name);
  [[nodiscard]] std::string plot(const std::string &title, const std::string &subtitle,
                                 const std::vector<size_t> &shown) const;

  std::vector<std::string> columns = {"step", "epoch", "lr", "loss"};
  std::vector<std::vector<double>> rows; ///< They may be short, and have NaN for no value.
};

} // namespace fusec
