# Installs the public headers, which docs/install.md lists, and the private ones that they include.
set(pending
    codegen/Printers.h
    codegen/export/Export.h
    ir/language/Model.h
    ir/language/Recipe.h
    passes/Pipeline.h
    passes/Planner.h
    passes/Rules.h
    runtime/data/Dataset.h
    runtime/device/Device.h
    runtime/files/Safetensors.h
    runtime/train/Trainer.h
    runtime/verify/Verify.h)

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
cmake_path(ABSOLUTE_PATH headers_folder BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
set(installed)
while(pending)
  list(POP_FRONT pending header)
  list(APPEND installed ${header})
  cmake_path(GET header PARENT_PATH folder)
  file(INSTALL "${root}/${header}" DESTINATION "${headers_folder}/${folder}")
  file(STRINGS "${root}/${header}" included REGEX "^#include \"")
  list(TRANSFORM included REPLACE "^#include \"(.*)\".*" "\\1")
  list(APPEND pending ${included})
  list(REMOVE_ITEM pending ${installed})
endwhile()
