# Debian and Ubuntu ship lit, unpackaged, in llvm-N-tools.
find_program(FUSEC_LIT NAMES lit llvm-lit lit.py HINTS ${LLVM_TOOLS_BINARY_DIR}
                                                       ${LLVM_INSTALL_PREFIX}/build/utils/lit)
find_program(FUSEC_FILECHECK FileCheck HINTS ${LLVM_TOOLS_BINARY_DIR})
find_program(FUSEC_PYTHON python3)
if(NOT FUSEC_LIT OR NOT FUSEC_FILECHECK OR NOT FUSEC_PYTHON)
  fusec_skipped_test(lit "lit, FileCheck or Python was not found")
  return()
endif()

get_filename_component(llvm_bin ${FUSEC_FILECHECK} DIRECTORY)
configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)
if(FUSEC_LIT MATCHES "\\.py$")
  list(PREPEND FUSEC_LIT ${FUSEC_PYTHON})
endif()
add_test(NAME lit COMMAND ${FUSEC_LIT} -sv --no-progress-bar ${CMAKE_CURRENT_BINARY_DIR})
set_tests_properties(lit PROPERTIES COST 2) # The longest starts first.
