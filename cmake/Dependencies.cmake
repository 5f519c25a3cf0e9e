# Debian and Ubuntu keep each LLVM release in a prefix of its own.
file(GLOB llvm_prefixes /usr/lib/llvm-*)
list(SORT llvm_prefixes COMPARE NATURAL ORDER DESCENDING)
find_package(LLVM REQUIRED CONFIG HINTS ${llvm_prefixes})
if(LLVM_VERSION_MAJOR LESS 14)
  message(FATAL_ERROR "fusec needs LLVM 14 or newer, but found ${LLVM_PACKAGE_VERSION}")
endif()

# LLVM 14's json::Array uses its vector while the element type is incomplete, which Clang rejects in
# C++20. In this copy of the header, for Clang and clang-tidy, those uses wait in templates.
# It can go with LLVM 14, which is the one that Debian 12 and Ubuntu 22.04 install.
if(LLVM_VERSION_MAJOR EQUAL 14)
  list(GET LLVM_INCLUDE_DIRS 0 llvm_headers)
  file(READ ${llvm_headers}/llvm/Support/JSON.h json)
  set(later "\n  template <typename Later = Array>")
  string(REGEX REPLACE "\n  ([a-zA-Z_ ]+[&*]?[^(<\n]*\\([^\n]*{[ \n]+(return )?)V([.[])"
                       "${later} \\1((Later *)this)->V\\3" json "${json}")
  string(REGEX REPLACE "\n  (friend [^\n]*return )L.V ==" "${later} \\1((const Later &)L).V ==" json
                       "${json}")
  file(GENERATE OUTPUT clang/llvm/Support/JSON.h CONTENT "${json}")
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    include_directories(BEFORE SYSTEM ${PROJECT_BINARY_DIR}/clang)
  endif()
endif()

find_package(fmt REQUIRED)
find_package(Threads REQUIRED)

# Linked statically where the system has the archive, so that fusec runs on machines without them.
# The order is that of linking.
set(FUSEC_DATA_LIBRARIES "")
set(FUSEC_DATA_INCLUDES "")
function(fusec_find_data_library name header package)
  find_library(FUSEC_${name}_LIBRARY NAMES lib${name}.a ${name})
  find_path(FUSEC_${name}_INCLUDE ${header})
  if(NOT FUSEC_${name}_LIBRARY OR NOT FUSEC_${name}_INCLUDE)
    message(FATAL_ERROR "lib${name} was not found: install ${package}")
  endif()
  set(FUSEC_DATA_LIBRARIES ${FUSEC_DATA_LIBRARIES} ${FUSEC_${name}_LIBRARY} PARENT_SCOPE)
  set(FUSEC_DATA_INCLUDES ${FUSEC_DATA_INCLUDES} ${FUSEC_${name}_INCLUDE} PARENT_SCOPE)
endfunction()
fusec_find_data_library(png png.h libpng-dev)
fusec_find_data_library(jpeg jpeglib.h libjpeg-dev)
fusec_find_data_library(exif libexif/exif-data.h libexif-dev)
fusec_find_data_library(archive archive.h libarchive-dev)
if(FUSEC_archive_LIBRARY MATCHES "\\.a$") # What the formats that fusec enables need of it.
  fusec_find_data_library(nettle nettle/aes.h nettle-dev)
  fusec_find_data_library(bz2 bzlib.h libbz2-dev)
  fusec_find_data_library(lzma lzma.h liblzma-dev)
  fusec_find_data_library(zstd zstd.h libzstd-dev)
endif()
fusec_find_data_library(z zlib.h zlib1g-dev)

# Only its header: the library is opened when `fusec fetch` runs.
find_path(FUSEC_curl_INCLUDE curl/curl.h)
if(NOT FUSEC_curl_INCLUDE)
  message(FATAL_ERROR "curl/curl.h was not found: install libcurl4-openssl-dev")
endif()
list(APPEND FUSEC_DATA_INCLUDES ${FUSEC_curl_INCLUDE})
