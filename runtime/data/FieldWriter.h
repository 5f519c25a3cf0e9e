// Turns the arrays of a model's inputs and targets into Samples.
#pragma once

#include "runtime/data/Array.h"
#include "runtime/data/Readers.h"

namespace fusec::data {

/// Whether a sample has its channels last. Fails if it fits in no way.
bool hasChannelsLast(const Array &array, const Field &field, const DataRequest &request);

class FieldWriter {
public:
  /// `samples` has its count. What is not stored is 0.
  FieldWriter(const DataRequest &request, Samples &samples);

  /// Sets the `size` elements from `first` of each of the field's samples.
  void store(const Array &array, const Field &field, int64_t first, int64_t size);
  /// Scales the record.
  void finish();

private:
  void storeNamedLabels(const Array &array);
  void storeBytes(const Array &array, const Field &field);
  void storeImageFiles(const Array &array, const Field &field);
  double settleScale(const Array &array, const Field &field, const ValueRange &range);
  void setInRecord(int64_t at, double value);
  void widenRecord();

  const DataRequest &request;
  Samples &samples;
  int64_t recordSize;
  std::map<const Field *, double> scales; ///< Of those in the record.
};

} // namespace fusec::data
