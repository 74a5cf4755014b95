# The command takes along the libraries that it needs and the system lacks, so that it depends on
# neither the checkout nor any torch. In a wheel, that is all there is.
set(bundle "${CMAKE_INSTALL_LIBDIR}/ckavg")
file(RELATIVE_PATH bundle_from_bin "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}/ckavg")
set_target_properties(ckavg PROPERTIES INSTALL_RPATH "$ORIGIN/${bundle_from_bin}")
# CMake pads a search path with empty entries, and its own look-up of libraries stops at those. The
# folder that conda's compiler adds comes after them, so it is named here as well.
cmake_path(GET ISAL_LIBRARY PARENT_PATH libraries_folder)
set_property(TARGET ckavg APPEND PROPERTY BUILD_RPATH "${libraries_folder}")
install(TARGETS ckavg RUNTIME_DEPENDENCY_SET needed)
if(CKAVG_REMOTE)
  set_target_properties(ckavg_transport PROPERTIES INSTALL_RPATH "$ORIGIN"
    BUILD_RPATH "${libraries_folder}")
  install(TARGETS ckavg_transport RUNTIME_DEPENDENCY_SET needed LIBRARY DESTINATION "${bundle}")
endif()
if(wheel_prefix)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
    [==[${Python_EXECUTABLE}]==] [==[${PROJECT_SOURCE_DIR}/scripts/bundle_libraries.py]==]
    \"\${CMAKE_INSTALL_PREFIX}\" [==[${wheel_prefix}]==] [==[${headers_prefix}]==])")
else()
  install(CODE "if(POLICY CMP0207)\n  cmake_policy(SET CMP0207 NEW)\nendif()")  # Or it warns.
  install(RUNTIME_DEPENDENCY_SET needed DESTINATION "${bundle}"
    PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread)\\.so"
    POST_EXCLUDE_REGEXES "^/lib" "^/usr/lib")
endif()

if(SKBUILD)
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/ckavg")
install(DIRECTORY include/ckavg TYPE INCLUDE)
install(TARGETS ckavg_core EXPORT core)
install(EXPORT core NAMESPACE ckavg:: DESTINATION "${package_folder}")
if(CKAVG_LIBTORCH)
  install(TARGETS ckavg_libtorch EXPORT libtorch)
  install(EXPORT libtorch NAMESPACE ckavg:: DESTINATION "${package_folder}")
endif()
write_basic_package_version_file(ckavgConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/ckavgConfig.cmake cmake/FindISAL.cmake cmake/FindLibTorch.cmake
  cmake/FindLibYAML.cmake cmake/FindPCRE2.cmake cmake/FindZstd.cmake
  "${PROJECT_BINARY_DIR}/ckavgConfigVersion.cmake" DESTINATION "${package_folder}")
