# One libFuzzer program per file: fuzz-Arrays for Arrays.cpp.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(fuzz-${name} ${source})
  target_link_libraries(fuzz-${name} PRIVATE fusec_runtime)
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
endforeach()
