# The commands are a library, so that the tests can run them with devices of their own.
file(GLOB_RECURSE commands CONFIGURE_DEPENDS fusec/*.cpp)
list(FILTER commands EXCLUDE REGEX "/main.cpp$")
add_library(fusec_commands STATIC ${commands})
target_link_libraries(fusec_commands PUBLIC fusec_runtime)
add_executable(fusec fusec/main.cpp)
target_link_libraries(fusec PRIVATE fusec_commands)

file(GLOB sources CONFIGURE_DEPENDS fusec-opt/*.cpp)
add_executable(fusec-opt ${sources})
target_link_libraries(fusec-opt PRIVATE fusec_codegen)

add_executable(fusec-time fusec-time/main.cpp)
target_link_libraries(fusec-time PRIVATE fusec_runtime)
