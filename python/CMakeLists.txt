find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

fusec_sources(sources)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE fusec_runtime)
# Nothing but the module's entry point is exported: PyTorch and Triton bring an LLVM of their own.
# For --wrap, see native/Module.cpp.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL LINKER:--wrap=stdin,--wrap=stdout,--wrap=stderr)

install(TARGETS _core DESTINATION fusec COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY ../models DESTINATION fusec COMPONENT python EXCLUDE_FROM_ALL)
if(SKBUILD)
  install(TARGETS fusec DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
endif()
