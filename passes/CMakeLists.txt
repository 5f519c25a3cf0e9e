fusec_sources(sources)
add_library(fusec_passes STATIC ${sources})
target_link_libraries(fusec_passes PUBLIC fusec_ir)
