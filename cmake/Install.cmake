# Two components: `tools` is all that a user needs, and `library` is for programs that link to fusec.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(layers ir passes codegen runtime)
set(shared ${CMAKE_INSTALL_DATADIR}/fusec)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/fusec)

# The built-in definitions and rules are compiled in. Their copies are there to be read and adapted.
file(GLOB_RECURSE rules CONFIGURE_DEPENDS passes/*.rules)
install(TARGETS fusec fusec-opt COMPONENT tools)
install(DIRECTORY models DESTINATION ${shared} COMPONENT tools)
install(FILES ${rules} DESTINATION ${shared}/rules COMPONENT tools)
install(DIRECTORY ir/library/ DESTINATION ${shared} COMPONENT tools)
install(DIRECTORY docs TYPE DOC COMPONENT tools)
install(FILES README.md CHANGELOG.md TYPE DOC COMPONENT tools OPTIONAL)

foreach(layer ${layers})
  set_target_properties(fusec_${layer} PROPERTIES EXPORT_NAME ${layer})
  target_compile_features(fusec_${layer} INTERFACE cxx_std_20)
  install(TARGETS fusec_${layer} EXPORT fusec ARCHIVE COMPONENT library
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/fusec)
endforeach()
install(CODE "set(headers_folder ${CMAKE_INSTALL_INCLUDEDIR}/fusec)" COMPONENT library)
install(SCRIPT cmake/PublicHeaders.cmake COMPONENT library)
install(EXPORT fusec NAMESPACE fusec:: FILE fusecTargets.cmake DESTINATION ${package}
        COMPONENT library)
configure_file(cmake/fusecConfig.cmake.in package/fusecConfig.cmake @ONLY)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/package/fusecConfigVersion.cmake
                                 COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package} COMPONENT library)

set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
string(TOLOWER fusec-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}
       CPACK_PACKAGE_FILE_NAME)
set(CPACK_SOURCE_GENERATOR TGZ)
set(CPACK_SOURCE_IGNORE_FILES /\\.git/ /\\.venv/ ^${PROJECT_BINARY_DIR}/)
set(CPACK_VERBATIM_VARIABLES ON)
include(CPack)
