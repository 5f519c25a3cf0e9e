fusec_sources(sources)
add_library(fusec_passes STATIC ${sources})
target_link_libraries(fusec_passes PUBLIC fusec_ir)

# A cached plan is only good for the planner that made it.
file(GLOB_RECURSE planner CONFIGURE_DEPENDS *.cpp *.h ${PROJECT_SOURCE_DIR}/ir/*.cpp
     ${PROJECT_SOURCE_DIR}/ir/*.h)
set(script ${PROJECT_SOURCE_DIR}/cmake/Fingerprint.cmake)
add_custom_command(
  OUTPUT Fingerprint.cpp
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=Fingerprint.cpp "-DFILES=${planner}" -P ${script}
  DEPENDS ${planner} ${script}
  VERBATIM)
target_sources(fusec_passes PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/Fingerprint.cpp)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/Fingerprint.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The search for a schedule spends half of its time in the loops over a warp's lanes.
set_source_files_properties(cost/Lanes.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
