# ckavg::ckavg, and ckavg::libtorch wherever LibTorch is found. Ask for the component "libtorch" to
# make its absence an error.
include(CMakeFindDependencyMacro)
list(APPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")
find_dependency(Threads)
find_dependency(ZLIB)
find_dependency(ISAL)
find_dependency(fmt)
find_package(LibTorch QUIET)
list(POP_BACK CMAKE_MODULE_PATH)

include("${CMAKE_CURRENT_LIST_DIR}/core.cmake")
if(TARGET LibTorch::cpu AND EXISTS "${CMAKE_CURRENT_LIST_DIR}/libtorch.cmake")
  include("${CMAKE_CURRENT_LIST_DIR}/libtorch.cmake")
  set(ckavg_libtorch_FOUND TRUE)
elseif(ckavg_FIND_REQUIRED_libtorch)
  set(ckavg_FOUND FALSE)
  set(ckavg_NOT_FOUND_MESSAGE "ckavg::libtorch needs LibTorch on CMAKE_PREFIX_PATH.")
endif()
