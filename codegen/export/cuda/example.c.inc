/* Trains on a folder of uncompressed IDX files, such as MNIST's, in their stored order. */
#include "model.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
  long count;
  float *images;
  int *labels;
} Samples;

static void check(const char *error) {
  if (!error) return;
  fprintf(stderr, "error: %s\n", error);
  exit(1);
}

static void *allocate(size_t bytes) {
  void *memory = malloc(bytes);
  check(memory ? NULL : "out of memory");
  return memory;
}

/* Returns the bytes of `*count` items of `size` each. */
static unsigned char *read_idx(const char *folder, const char *split, const char *name, long size, long *count) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s-%s-ubyte", folder, split, name);
  FILE *file = fopen(path, "rb");
  unsigned char head[4], *bytes = NULL;
  if (file && fread(head, 4, 1, file) == 1 && head[2] == 8) {
    double item = 1;
    for (int axis = 0, axes = head[3]; axis < axes && fread(head, 4, 1, file) == 1; axis++) {
      long extent = (long)head[0] << 24 | head[1] << 16 | head[2] << 8 | head[3];
      if (axis == 0) *count = extent;
      else item *= extent;
    }
    if (item == size && *count > 0) bytes = allocate(*count * size);
  }
  if (!bytes || fread(bytes, size, *count, file) != (size_t)*count) {
    fprintf(stderr, "error: %s is missing, or not an IDX file with items of %ld bytes\n", path, size);
    exit(1);
  }
  fclose(file);
  return bytes;
}

static Samples read_samples(const char *folder, const char *split) {
  long count = 0, labelled = 0;
  unsigned char *pixels = read_idx(folder, split, "images-idx3", MODEL_IMAGE, &count);
  unsigned char *labels = read_idx(folder, split, "labels-idx1", 1, &labelled);
  check(count == labelled ? NULL : "the numbers of images and labels differ");
  Samples samples = {count, allocate(count * MODEL_IMAGE * sizeof(float)), allocate(count * sizeof(int))};
  for (long i = 0; i < count * MODEL_IMAGE; i++) samples.images[i] = pixels[i] / 255.0f;
  for (long i = 0; i < count; i++) {
    samples.labels[i] = labels[i];
    check(samples.labels[i] < MODEL_CLASSES ? NULL : "the data has more classes than the model");
  }
  free(pixels);
  free(labels);
  return samples;
}

static void test(Model *model, Samples samples) {
  float *logits = allocate(samples.count * MODEL_CLASSES * sizeof(float));
  check(model_predict(model, samples.images, samples.count, logits));
  double loss = 0, right = 0;
  for (long i = 0; i < samples.count; i++) {
    const float *scores = logits + i * MODEL_CLASSES;
    int best = 0;
    double sum = 0;
    for (int c = 0; c < MODEL_CLASSES; c++) best = scores[c] > scores[best] ? c : best;
    for (int c = 0; c < MODEL_CLASSES; c++) sum += exp(scores[c] - scores[best]);
    loss += log(sum) + scores[best] - scores[samples.labels[i]];
    right += best == samples.labels[i];
  }
  printf("test accuracy %.2f%%, loss %.6f\n", 100 * right / samples.count, loss / samples.count);
  free(logits);
}

int main(int argc, char **argv) {
  if (argc < 2 || argc > 4) {
    fprintf(stderr, "usage: %s IDX_FOLDER [SAVE.safetensors [LOAD.safetensors]]\n", argv[0]);
    return 2;
  }
  check(MODEL_CLASSES > 0 && MODEL_FIELDS == 0 ? NULL : "this example feeds only classifiers of images; see model.h");
  Samples train = read_samples(argv[1], "train"), held_out = read_samples(argv[1], "t10k");
  Model *model;
  check(model_create(&model, 0));
  if (argc > 3) check(model_load(model, argv[3]));
  long step = 0, total = (train.count + MODEL_BATCH - 1) / MODEL_BATCH * MODEL_EPOCHS;
  for (int epoch = 1; epoch <= MODEL_EPOCHS; epoch++) {
    double sum = 0;
    for (long first = 0; first < train.count; first += MODEL_BATCH) {
      int count = train.count - first < MODEL_BATCH ? (int)(train.count - first) : MODEL_BATCH;
      float loss;
      int numbers[MODEL_BATCH];
      for (int i = 0; i < count; i++) numbers[i] = (int)first + i;
      model_set_context(model, (ModelContext){NULL, numbers, epoch - 1, total});
      check(model_train_step(model, train.images + first * MODEL_IMAGE, train.labels + first, count,
                             model_learning_rate(step++, total), &loss));
      check(isfinite(loss) ? NULL : "the loss is not finite");
      sum += (double)loss * count;
    }
    printf("epoch %d: loss %.6f\n", epoch, sum / train.count);
  }
  model_set_context(model, (ModelContext){0});
  test(model, held_out);
  if (argc > 2) check(model_save(model, argv[2]));
  model_destroy(model);
  return 0;
}
