fusec_sources(sources)
add_library(fusec_codegen STATIC ${sources})
target_link_libraries(fusec_codegen PUBLIC fusec_passes)
