set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Hardware.h)
file(READ Hardware.h hardware)
file(CONFIGURE OUTPUT HardwareText.inc CONTENT "R\"text(@hardware@)text\"" @ONLY)

# Compiled kernels call back into the program that loads them, so it keeps and exports all of this.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/main.cpp$")
add_library(fusec_host OBJECT ${sources})
target_include_directories(fusec_host PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(fusec_host PRIVATE -O2 -fno-semantic-interposition -ftls-model=initial-exec)
target_link_libraries(fusec_host PUBLIC fusec_runtime)
target_link_options(fusec_host INTERFACE -rdynamic)

add_executable(fusec-host main.cpp)
target_link_libraries(fusec-host PRIVATE fusec_host fusec_commands)
