# A test that says why it cannot run, and that ctest counts as skipped.
function(fusec_skipped_test name reason)
  message(STATUS "${reason}: the ${name} tests are skipped")
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "Skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped")
endfunction()

# Keeps what the tests compile out of the user's cache.
set(test_cache XDG_CACHE_HOME=${CMAKE_CURRENT_BINARY_DIR}/cache)

add_subdirectory(host)
add_subdirectory(lit)
add_subdirectory(random)
add_test(NAME install COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/install/run.sh ${PROJECT_BINARY_DIR}
                              ${CMAKE_COMMAND} ${CMAKE_CXX_COMPILER} ${LLVM_DIR})
set_tests_properties(install PROPERTIES ENVIRONMENT CMAKE_GENERATOR=${CMAKE_GENERATOR})

execute_process(COMMAND python3 -c "import pytest, torch" RESULT_VARIABLE lacks_packages ERROR_QUIET)
if(lacks_packages)
  fusec_skipped_test(python "python3 lacks pytest or PyTorch; tools/test-python.sh installs them")
else()
  add_test(NAME python COMMAND python3 -m pytest -q -rs ${CMAKE_CURRENT_SOURCE_DIR}/python)
  set_tests_properties(python PROPERTIES ENVIRONMENT "FUSEC=$<TARGET_FILE:fusec>;${test_cache}")
endif()

find_package(GTest)
if(NOT GTest_FOUND)
  fusec_skipped_test(unit "GoogleTest was not found")
  return()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS unit/*.cpp)
if(NOT sources)
  return()
endif()
add_executable(fusec-tests ${sources})
target_link_libraries(fusec-tests PRIVATE fusec_host fusec_cuda_headers GTest::gmock GTest::gtest_main)
target_compile_options(fusec-tests PRIVATE -O0) # They take longer to compile than to run.
foreach(shard 0 1 2 3) # So that ctest can run them side by side.
  add_test(NAME unit-${shard} COMMAND fusec-tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(unit-${shard} PROPERTIES ENVIRONMENT
                       "GTEST_TOTAL_SHARDS=4;GTEST_SHARD_INDEX=${shard};${test_cache}")
endforeach()
