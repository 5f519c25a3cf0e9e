#include "python/native/Bindings.h"
#include "runtime/device/Device.h"

#include <cstdio>

// Debian's libpng.a and libjpeg.a are compiled for executables, and expect `stderr` within the
// binary that holds them. The linker's --wrap sends them to this copy.
// NOLINTBEGIN
extern "C" {
extern FILE *__real_stderr;
FILE *__wrap_stderr = __real_stderr;
}
// NOLINTEND

NB_MODULE(_core, module) {
  using namespace fusec::python;
  // PyTorch's registry of operators keeps compiled kernels alive until the process ends.
  nb::set_leak_warnings(false);
  module.attr("version") = FUSEC_VERSION;

  nb::object error = nb::steal(PyErr_NewExceptionWithDoc(
      "fusec.Error", "Bad input, or a run that failed.", PyExc_RuntimeError, nullptr));
  module.attr("Error") = error;
  nb::register_exception_translator(
      [](const std::exception_ptr &thrown, void *type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const fusec::Error &caught) {
          // A message may quote bytes of a file that are not UTF-8.
          std::string text = fusec::causeOf(caught);
          nb::object message =
              nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
          PyErr_SetObject(static_cast<PyObject *>(type), message.ptr());
        }
      },
      error.release().ptr());

  bindTraining(module);
  bindOperators(module);
}
