# Debian and Ubuntu keep each LLVM release in a prefix of its own.
file(GLOB llvm_prefixes /usr/lib/llvm-*)
list(SORT llvm_prefixes COMPARE NATURAL ORDER DESCENDING)
find_package(LLVM REQUIRED CONFIG HINTS ${llvm_prefixes})
if(LLVM_VERSION_MAJOR LESS 14)
  message(FATAL_ERROR "fusec needs LLVM 14 or newer, but found ${LLVM_PACKAGE_VERSION}")
endif()

find_package(fmt REQUIRED)
find_package(ZLIB REQUIRED)
find_package(Threads REQUIRED)
