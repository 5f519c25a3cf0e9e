add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    $<$<BOOL:${FUSEC_WERROR}>:-Werror>)

# Every .cpp file in the current folder and below it.
function(fusec_sources variable)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/*.cpp)
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# Compiles a target's sources folder by folder, which reads the libraries' headers far less often.
# The files of a folder therefore must not give one name to different things.
function(fusec_unite_sources)
  foreach(target ${ARGN})
    if(NOT TARGET ${target})
      continue()
    endif()
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    # GCC takes an included .cpp file for a header.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
    get_target_property(sources ${target} SOURCES)
    foreach(source ${sources})
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(GET folder FILENAME group)
      set_source_files_properties(${source} TARGET_DIRECTORY ${target}
                                  PROPERTIES UNITY_GROUP ${group})
    endforeach()
  endforeach()
endfunction()

# Compiles text files into a target, for embeddedFile() in ir/support/Embedded.h.
function(fusec_embed target)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/EmbeddedFiles.cpp)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${output} "-DFILES=${ARGN}" -P
            ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    DEPENDS ${ARGN} ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
  set_source_files_properties(${output} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()
