// fusec import: writes a model and its weights from an ONNX file.
#include "runtime/exchange/Onnx.h"
#include "runtime/files/Files.h"
#include "tools/fusec/Options.h"
#include "tools/fusec/Terminal.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>

namespace cl = llvm::cl;
namespace fs = llvm::sys::fs;

namespace fusec {

/// --shape, with blanks between the sizes.
static std::string sampleSizes(const Option<std::string> &shape) {
  llvm::SmallVector<llvm::StringRef> sizes;
  if (shape.given())
    llvm::StringRef(*shape).split(sizes, 'x');
  for (llvm::StringRef text : sizes)
    if (int size = 0; text.getAsInteger(10, size) || size < 1)
      throw UsageError("--shape takes the sizes of one sample, such as 3x32x32");
  return llvm::join(sizes, " ");
}

int importCommand(const Invocation &invocation) {
  cl::opt<std::string> input(cl::Positional, cl::Required, cl::desc("NET.onnx"));
  Option<std::string> output("o", "file", "The model file to write");
  Option<std::string> save("save", "file",
                           "The weights to write (default: beside it, as .safetensors)");
  Option<std::string> shape("shape", "CxHxW",
                            "The sizes of a sample, if the file leaves them open");
  Option<bool> values("values", "", "The output is numbers to predict, not scores of classes");
  Option<bool> noCheck("no-check", "", "Do not compare the result with ONNX Runtime");
  invocation.parse();
  if (!output.given())
    throw UsageError("import needs -o MODEL");
  std::string modelPath = outputPath(output), weightsPath = outputPath(save);
  if (!save.given()) {
    llvm::SmallString<128> beside(modelPath);
    llvm::sys::path::replace_extension(beside, "safetensors");
    checkWritable(weightsPath = std::string(beside));
  }
  if (modelPath == weightsPath || fs::equivalent(modelPath, input) ||
      fs::equivalent(weightsPath, input))
    throw UsageError("the input, the model and its weights need three different files");

  ImportedModel model =
      importOnnx({input, weightsPath, sampleSizes(shape), *values, !*noCheck}, terminalObserver());
  writeSafetensors(weightsPath, model.weights);
  writeFile(modelPath, model.text);
  printDiagnostic(formatted("wrote {} and {}", modelPath, weightsPath));
  return 0;
}

} // namespace fusec
