fusec_sources(sources)
add_library(fusec_runtime STATIC ${sources})
target_link_libraries(fusec_runtime PUBLIC fusec_codegen)
target_link_libraries(fusec_runtime PRIVATE ZLIB::ZLIB ${CMAKE_DL_LIBS})
