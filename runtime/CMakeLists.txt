fusec_sources(sources)
if(NOT FUSEC_CUDA_INCLUDES)
  list(FILTER sources EXCLUDE REGEX "/cuda/(Cuda|Driver|Libraries|Nvrtc)[A-Za-z]*.cpp$")
endif()
if(NOT FUSEC_HAS_CUPTI)
  list(FILTER sources EXCLUDE REGEX "/cuda/Cupti.cpp$")
endif()
add_library(fusec_runtime STATIC ${sources})
target_link_libraries(fusec_runtime PUBLIC fusec_codegen)
target_include_directories(fusec_runtime SYSTEM PRIVATE ${FUSEC_DATA_INCLUDES})
target_link_libraries(fusec_runtime PRIVATE "$<BUILD_INTERFACE:${FUSEC_DATA_LIBRARIES}>"
                      "$<INSTALL_INTERFACE:png;jpeg;exif;archive;z>" ${CMAKE_DL_LIBS})

# Linking to this gives a target NVIDIA's headers, if they were found.
add_library(fusec_cuda_headers INTERFACE)
target_include_directories(fusec_cuda_headers SYSTEM INTERFACE ${FUSEC_CUDA_INCLUDES})
target_compile_definitions(
  fusec_cuda_headers INTERFACE $<$<BOOL:${FUSEC_CUDA_INCLUDES}>:FUSEC_HAS_CUDA>
                               $<$<BOOL:${FUSEC_HAS_CUPTI}>:FUSEC_HAS_CUPTI>)
target_link_libraries(fusec_runtime PRIVATE $<BUILD_INTERFACE:fusec_cuda_headers>)
set_source_files_properties(
  device/cuda/Libraries.cpp PROPERTIES COMPILE_DEFINITIONS
                                       FUSEC_CUDA_BUILD_ROOT="${FUSEC_CUDA_ROOT}")
