cmake_minimum_required(VERSION 3.22)
project(fusec VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_CXX_FLAGS_RELEASE "-O1")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  set(unity ON) # Who names a build type is likely to edit.
endif()

option(FUSEC_UNITY "Compile each folder as one file: quick from scratch, slow after edits" ${unity})
option(FUSEC_TESTS "Build the tests" ON)
option(FUSEC_PYTHON_MODULE "Build the Python module (needs nanobind)" OFF)
option(FUSEC_WERROR "Treat warnings as errors" OFF)
option(FUSEC_FUZZ "Build the fuzzers, and everything under ASan and UBSan (needs Clang)" OFF)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Layers.cmake)

if(FUSEC_FUZZ)
  add_compile_options(-gline-tables-only -fsanitize=fuzzer-no-link,address,undefined
                      -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

# Each layer depends only on those above it.
add_subdirectory(ir)
add_subdirectory(passes)
add_subdirectory(codegen)
add_subdirectory(runtime)
add_subdirectory(tools)
include(cmake/Install.cmake)

if(FUSEC_PYTHON_MODULE)
  add_subdirectory(python)
endif()
if(FUSEC_FUZZ)
  add_subdirectory(test/fuzz)
endif()
if(FUSEC_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
if(FUSEC_UNITY)
  fusec_unite_sources(fusec_ir fusec_passes fusec_codegen fusec_runtime fusec_commands fusec-opt
                      _core fusec_host fusec-random fusec-tests)
endif()
