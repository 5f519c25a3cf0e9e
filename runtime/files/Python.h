// The built-in Python scripts, which use the official packages of other projects' formats.
#pragma once

#include "runtime/files/Files.h"

#include <vector>

namespace fusec {

/// Names the Python to use unless $FUSEC_PYTHON does: the one that has loaded fusec.
void setDefaultPython(const std::string &path);

/// `need` starts the Error if there is none.
std::string findPython(const std::string &need);

/// Copies an embedded script and those beside it into `folder`, and runs it with the folder and
/// `arguments`. It reports an error in the file "error". `need` starts the message if there is no
/// Python.
void runPythonScripts(const std::string &entry, const TemporaryFolder &folder,
                      const std::vector<std::string> &arguments, const std::string &need);

} // namespace fusec
