fusec_sources(sources)
add_executable(fusec-random ${sources})
target_link_libraries(fusec-random PRIVATE fusec_host)
add_test(NAME random COMMAND fusec-random --count 6 --jobs 1)
