add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    $<$<BOOL:${FUSEC_WERROR}>:-Werror>)

# Every .cpp file in the current folder and below it.
function(fusec_sources variable)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/*.cpp)
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# Compiles text files into a target, for embeddedFile() in ir/Embedded.h.
function(fusec_embed target)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/EmbeddedFiles.cpp)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${output} "-DFILES=${ARGN}" -P
            ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    DEPENDS ${ARGN} ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
endfunction()
