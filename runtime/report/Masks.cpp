#include "runtime/report/Masks.h"

#include "ir/graph/GraphBuilder.h"
#include "runtime/files/Files.h"

#include <png.h>

#include <cmath>
#include <filesystem>
#include <set>

namespace fusec {

constexpr int64_t mostMaskClasses = 256;

/// With PASCAL VOC's colours, which deal a number's bits out to red, green and blue.
static std::string encodeMask(const std::vector<uint8_t> &classes, int64_t height, int64_t width) {
  std::vector<uint8_t> palette(3 * mostMaskClasses);
  for (int number = 0; number < mostMaskClasses; ++number)
    for (int bit = 0; bit < 8; ++bit)
      palette[3 * number + bit % 3] |= (number >> bit & 1) << (7 - bit / 3);
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(width),
                  .height = static_cast<png_uint_32>(height),
                  .format = PNG_FORMAT_RGB_COLORMAP,
                  .colormap_entries = mostMaskClasses};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(size, '\0');
  if (!png_image_write_to_memory(&image, bytes.data(), &size, 0, classes.data(), 0, palette.data()))
    fail("cannot encode a mask: {}", image.message);
  bytes.resize(size);
  return bytes;
}

MaskWriter::MaskWriter(const Graph &model, std::string folder)
    : folder(std::move(folder)), output(model.outputs[0].name),
      shape(model[model.outputs[0].value].shape) {
  if (shape.size() != 4 || findAxis(shape, "c") != 1 || shape[1].size < 2 ||
      shape[1].size > mostMaskClasses)
    fail("masks need a first output [n, c, h, w] with the scores of 2 to {} classes, not {}",
         mostMaskClasses, printShape(shape));
}

void MaskWriter::add(const std::string &input, const Samples &samples) {
  namespace fs = std::filesystem;
  std::set<fs::path> inputs;
  for (const std::string &file : samples.files)
    inputs.insert(fs::weakly_canonical(file));
  for (int64_t i = 0; i < samples.count; ++i) {
    std::string source = samples.names.empty() ? input : samples.names[i];
    std::string number = samples.names.empty() ? formatted("_{}", i) : "";
    const std::string &path = paths.emplace_back(
        formatted("{}/{}{}.png", folder, fs::path(source).stem().string(), number));
    if (auto [first, isNew] = sources.emplace(path, source); !isNew)
      fail("{} would be the mask of both {} and {}", path, first->second, source);
    if (inputs.contains(fs::weakly_canonical(path)))
      fail("the mask {} would overwrite the data; give another folder", path);
  }
}

void MaskWriter::write(Predictor &predictor, const Samples &samples) {
  if (std::error_code problem; std::filesystem::create_directories(folder, problem), problem)
    fail("cannot make the folder {}: {}", folder, problem.message());
  int64_t classes = shape[1].size, pixels = shape[2].size * shape[3].size;
  predictor.run(samples, [&](int64_t, int64_t count, const Logs &logs) {
    for (int64_t sample = 0; sample < count; ++sample) {
      const float *scores = &logs.at(output)[sample * classes * pixels];
      const std::string &path = paths.at(written++);
      std::vector<uint8_t> best(pixels);
      for (int64_t at = 0; at < classes * pixels; ++at) {
        if (std::isnan(scores[at]))
          fail("the scores of {} are not finite; check the weights", sources.at(path));
        if (int64_t pixel = at % pixels; scores[at] > scores[best[pixel] * pixels + pixel])
          best[pixel] = static_cast<uint8_t>(at / pixels);
      }
      writeFile(path, encodeMask(best, shape[2].size, shape[3].size));
    }
  });
}

} // namespace fusec
