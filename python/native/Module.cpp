#include "python/native/Bindings.h"
#include "runtime/device/Device.h"
#include "runtime/files/Python.h"

#include <cstdio>

// Debian's static libraries are compiled for executables, and expect the standard streams within
// the binary that holds them. The linker's --wrap sends them to these copies. NOLINTBEGIN
extern "C" {
extern FILE *__real_stdin, *__real_stdout, *__real_stderr;
FILE *__wrap_stdin = __real_stdin, *__wrap_stdout = __real_stdout, *__wrap_stderr = __real_stderr;
}
// NOLINTEND

NB_MODULE(_core, module) {
  using namespace fusec::python;
  // PyTorch's registry of operators keeps compiled kernels alive until the process ends.
  nb::set_leak_warnings(false);
  module.attr("version") = FUSEC_VERSION;
  if (nb::object python = nb::module_::import_("sys").attr("executable"); !python.is_none())
    fusec::setDefaultPython(nb::cast<std::string>(python));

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

  bindModels(module);
  bindData(module);
  bindTraining(module);
  bindSweeps(module);
  bindOperators(module);
}
