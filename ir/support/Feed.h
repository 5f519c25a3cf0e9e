// How a step finds its samples. The interpreter includes this file, and both back ends paste it
// into the code they emit, so it has no includes.
#pragma once

#ifndef FUSEC_INLINE
#define FUSEC_INLINE inline
#endif

namespace fusec {

/// Numbers that change from step to step are a row of settings. The recipe decides which columns
/// follow the first.
constexpr int learningRate = 0, mostSettings = 1024;

/// One pass over a data set, or over a part of it. It lives in the device's memory.
struct Feed {
  const unsigned char *pixels; ///< [sample][c][h][w]; null when `reals` holds the images.
  const float *reals;          ///< Images that are already on the 0..1 scale.
  const int *labels;           ///< [sample]
  const int *order;            ///< [samples]: the pass visits these, `batch` at a time.
  const float *settings;       ///< [step][settingsStride]
  int firstStep;               ///< The step of this pass that slot 0 stands for.
  int samples;
  int batch;
  unsigned seed;        ///< Of the run.
  unsigned stepsBefore; ///< Steps of the run that came before this pass.
  int settingsStride = 1;
  const float *fields = nullptr; ///< [sample][value]: further inputs and targets.
  /// Beside `order`, the samples' numbers in their data set. Null if they are the same.
  const int *numbers = nullptr;
  int pass = 0;                              ///< The epoch, or the view of an evaluation.
  const unsigned char *fieldBytes = nullptr; ///< In place of `fields`: those times `fieldDivisor`.
  float fieldDivisor = 1;
  const float *stretches = nullptr; ///< [sample]: how much wider its photo was. Null if all are 1.
};

struct Step {
  Feed feed;
  int index; ///< Within the pass.
  int size;  ///< Real samples. The rest of a last, smaller batch repeats its last sample.
};

FUSEC_INLINE Step beginStep(const Feed *feed, int slot) {
  int index = feed->firstStep + slot;
  int left = feed->samples - index * feed->batch;
  return {*feed, index, left < feed->batch ? left : feed->batch};
}

FUSEC_INLINE int step_index(const Step &step) { return step.index; }
FUSEC_INLINE int batch_size(const Step &step) { return step.size; }

FUSEC_INLINE float setting(const Step &step, int which) {
  return step.feed.settings[step.index * step.feed.settingsStride + which];
}

FUSEC_INLINE int sampleAt(const Step &step, int n) {
  return step.feed.order[step.index * step.feed.batch + (n < step.size ? n : step.size - 1)];
}

FUSEC_INLINE int label(const Step &step, int n) { return step.feed.labels[sampleAt(step, n)]; }

/// Element `offset` of the batch's n-th image, which has `size` elements, scaled to 0..1.
FUSEC_INLINE float pixel(const Step &step, int n, int size, int offset) {
  long long at = static_cast<long long>(sampleAt(step, n)) * size + offset;
  // Nothing waits for either load inside a branch, so a thread's loads are all in flight at once.
  int byte = step.feed.pixels ? step.feed.pixels[at] : 0;
  float scaled = step.feed.pixels ? 0 : step.feed.reals[at];
  return static_cast<float>(byte) * (1.0F / 255) + scaled;
}

/// The same for the `size` values of a sample's fields. Any offset is safe, so it needs no guard.
FUSEC_INLINE float field(const Step &step, int n, int size, int offset) {
  int inside = offset < 0 ? 0 : offset < size ? offset : size - 1;
  long long at = static_cast<long long>(sampleAt(step, n)) * size + inside;
  if (step.feed.fieldBytes)
    return static_cast<float>(step.feed.fieldBytes[at]) / step.feed.fieldDivisor;
  return step.feed.fields[at];
}

FUSEC_INLINE float stretch(const Step &step, int n) {
  return step.feed.stretches ? step.feed.stretches[sampleAt(step, n)] : 1;
}

FUSEC_INLINE int pass_number(const Step &step) { return step.feed.pass; }

FUSEC_INLINE int sample_number(const Step &step, int n) {
  const int *numbers = step.feed.numbers ? step.feed.numbers : step.feed.order;
  return numbers[step.index * step.feed.batch + (n < step.size ? n : step.size - 1)];
}

FUSEC_INLINE unsigned mixBits(unsigned x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

/// Counter-based: a function of the seed, the step, the stream and the index, in [0, 1).
FUSEC_INLINE float uniform(const Step &step, int stream, int index) {
  unsigned key = mixBits(mixBits(step.feed.seed + 0x9e3779b9U * static_cast<unsigned>(stream + 1)) +
                         step.feed.stepsBefore + static_cast<unsigned>(step.index));
  unsigned bits = mixBits(mixBits(static_cast<unsigned>(index) ^ key) + key);
  return static_cast<float>(static_cast<int>(bits >> 8)) * (1.0F / 16777216);
}

} // namespace fusec
