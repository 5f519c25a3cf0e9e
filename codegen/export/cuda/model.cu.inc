#include "model.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

cudaError_t model_launch_train_step(const void *feed, float *memory, cudaStream_t stream);
cudaError_t model_launch_predict(const void *feed, float *memory, cudaStream_t stream);

namespace {

struct Tensor {
  const char *name, *shape;
  size_t offset, size;
  double fill, bound; // It starts at fill + uniform(-bound, bound),
  std::vector<double> start; // or with these values, which a formula gave at the export.
};

const std::vector<Tensor> tensors = {
@TENSORS@};
constexpr size_t memory_floats = @MEMORY@, loss_offset = @LOSS@, logits_offset = @LOGITS@;
constexpr double peak_rate = @LR@, beta1 = @BETA1@, beta2 = @BETA2@;
constexpr enum { constant, cosine, onecycle } schedule = @SCHEDULE@;

// How the kernels find their samples.
@FEED@

struct Step {
  Feed feed;
  float settings[3]; // The learning rate, and Adam's two corrections.
};

struct Inputs {
  Step step;
  int order[MODEL_BATCH], labels[MODEL_BATCH];
  alignas(16) float images[size_t{MODEL_BATCH} * MODEL_IMAGE];
};

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <typename T> void copy(T *to, const T *from, size_t count) {
  check(cudaMemcpy(to, from, count * sizeof(T), cudaMemcpyDefault));
}

template <typename Work> const char *guarded(Work work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception &error) {
    return (message = error.what()).c_str();
  }
}

// The values of a tensor in a safetensors file, whose header has no white space left.
const char *find_tensor(const Tensor &tensor, const std::string &header, const char *data, size_t size) {
  size_t start = header.find('"' + std::string(tensor.name) + "\":{");
  if (start == std::string::npos) return nullptr;
  std::string entry = header.substr(start, header.find('}', start) - start);
  size_t offsets = entry.find("\"data_offsets\":"), begin = 0, end = 0;
  bool fits = offsets != std::string::npos && entry.find("\"dtype\":\"F32\"") != std::string::npos &&
              entry.find(std::string("\"shape\":") + tensor.shape) != std::string::npos &&
              std::sscanf(&entry[offsets], "\"data_offsets\":[%zu,%zu]", &begin, &end) == 2 &&
              begin <= end && end <= size && end - begin == tensor.size * sizeof(float);
  return fits ? data + begin : nullptr;
}

double anneal(double from, double to, double progress) {
  return to + (from - to) * (1 + std::cos(3.141592653589793 * progress)) / 2;
}

} // namespace

struct Model {
  float *memory = nullptr; // On the device, as `inputs` is.
  void *inputs = nullptr;
  unsigned seed = 0, steps = 0;

  void feed(const float *images, int count, float learning_rate) {
    Inputs *to = static_cast<Inputs *>(inputs);
    Step step = {{}, {learning_rate, float(1 / (1 - std::pow(beta1, steps + 1.0))),
                      float(1 / (1 - std::pow(beta2, steps + 1.0)))}};
    step.feed.reals = to->images;
    step.feed.labels = to->labels;
    step.feed.order = to->order;
    step.feed.settings = to->step.settings;
    step.feed.samples = count;
    step.feed.batch = MODEL_BATCH;
    step.feed.seed = seed;
    step.feed.stepsBefore = steps;
    copy(&to->step, &step, 1);
    copy(to->images, images, size_t(count) * MODEL_IMAGE);
  }
};

const char *model_create(Model **result, unsigned seed) {
  Model *model = nullptr;
  const char *error = guarded([&] {
    model = new Model{nullptr, nullptr, seed};
    check(cudaMalloc(&model->memory, memory_floats * sizeof(float)));
    check(cudaMemset(model->memory, 0, memory_floats * sizeof(float)));
    check(cudaMalloc(&model->inputs, sizeof(Inputs)));
    check(cudaMemset(model->inputs, 0, sizeof(Inputs)));
    std::vector<int> order(MODEL_BATCH);
    std::iota(order.begin(), order.end(), 0);
    copy(static_cast<Inputs *>(model->inputs)->order, order.data(), order.size());
    std::mt19937 random(seed);
    for (const Tensor &tensor : tensors) {
      std::vector<float> values(tensor.size);
      for (float &value : values) value = float(tensor.fill + tensor.bound * (random() * 0x1p-31 - 1));
      if (!tensor.start.empty()) values.assign(tensor.start.begin(), tensor.start.end());
      copy(model->memory + tensor.offset, values.data(), values.size());
    }
  });
  if (error) model_destroy(model);
  *result = error ? nullptr : model;
  return error;
}

void model_destroy(Model *model) {
  if (!model) return;
  cudaFree(model->memory);
  cudaFree(model->inputs);
  delete model;
}

const char *model_load(Model *model, const char *path) {
  return guarded([&] {
    std::ostringstream stream;
    if (!(stream << std::ifstream(path, std::ios::binary).rdbuf()))
      throw std::runtime_error(std::string("cannot read ") + path);
    std::string file = stream.str();
    unsigned long long length = 0;
    file.copy(reinterpret_cast<char *>(&length), 8);
    if (file.size() < 8 || length > file.size() - 8)
      throw std::runtime_error(std::string(path) + " is not a safetensors file");
    std::string header = file.substr(8, length);
    header.erase(std::remove_if(header.begin(), header.end(), [](unsigned char c) { return c <= ' '; }), header.end());
    std::vector<const char *> found;
    for (const Tensor &tensor : tensors)
      if (!found.emplace_back(find_tensor(tensor, header, &file[8 + length], file.size() - 8 - length)))
        throw std::runtime_error(std::string(path) + " has no float32 tensor '" + tensor.name + "' of shape " + tensor.shape);
    for (size_t i = 0; i < found.size(); i++)
      copy(reinterpret_cast<char *>(model->memory + tensors[i].offset), found[i], tensors[i].size * sizeof(float));
  });
}

const char *model_save(Model *model, const char *path) {
  return guarded([&] {
    std::string header = R"({"__metadata__":{"format":"pt"})";
    std::vector<float> data;
    for (const Tensor &tensor : tensors) {
      size_t begin = data.size();
      data.resize(begin + tensor.size);
      copy(&data[begin], model->memory + tensor.offset, tensor.size);
      header += ",\"" + std::string(tensor.name) + R"(":{"dtype":"F32","shape":)" + tensor.shape + R"(,"data_offsets":[)" +
                std::to_string(4 * begin) + "," + std::to_string(4 * data.size()) + "]}";
    }
    header += '}';
    header.append(-header.size() % 8, ' ');
    unsigned long long length = header.size();
    // Through another name, so that a failure leaves an earlier file whole.
    std::string partial = std::string(path) + ".partial";
    std::ofstream file(partial, std::ios::binary);
    file.write(reinterpret_cast<const char *>(&length), 8) << header;
    file.write(reinterpret_cast<const char *>(data.data()), data.size() * sizeof(float));
    file.close();
    if (!file || std::rename(partial.c_str(), path) != 0) {
      std::remove(partial.c_str());
      throw std::runtime_error(std::string("cannot write ") + path);
    }
  });
}

float model_learning_rate(long step, long total_steps) {
  if (schedule == constant || total_steps < 1) return peak_rate;
  if (schedule == cosine) return anneal(peak_rate, 0, double(step) / total_steps);
  double peak = 0.3 * total_steps - 1, first = peak_rate / 25;
  return step <= peak ? anneal(first, peak_rate, step / peak)
                      : anneal(peak_rate, first / 1e4, (step - peak) / (total_steps - 1 - peak));
}

const char *model_train_step(Model *model, const float *images, const int *labels, int count,
                             float learning_rate, float *loss) {
  return guarded([&] {
    if (count < 1 || count > MODEL_BATCH) throw std::runtime_error("a step takes 1 to @BATCH@ samples");
    model->feed(images, count, learning_rate);
    copy(static_cast<Inputs *>(model->inputs)->labels, labels, count);
    check(model_launch_train_step(model->inputs, model->memory, nullptr));
    model->steps++;
    if (!loss) return;
    std::vector<float> losses(count);
    copy(losses.data(), model->memory + loss_offset, count);
    *loss = float(std::accumulate(losses.begin(), losses.end(), 0.0) / count);
  });
}

const char *model_predict(Model *model, const float *images, long count, float *logits) {
  return guarded([&] {
    for (long first = 0; first < count; first += MODEL_BATCH) {
      int size = int(std::min<long>(MODEL_BATCH, count - first));
      model->feed(images + first * MODEL_IMAGE, size, 0);
      check(model_launch_predict(model->inputs, model->memory, nullptr));
      copy(logits + first * MODEL_CLASSES, model->memory + logits_offset, size_t(size) * MODEL_CLASSES);
    }
  });
}
