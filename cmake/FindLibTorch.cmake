# LibTorch's headers and CPU libraries. Torch's own package is not used, since with a CUDA build of
# torch it demands the CUDA toolkit, and its flags would reach targets that need only the headers.
#
#   LibTorch::headers   c10's dtypes and at::vec, which need no library
#   LibTorch::cpu       tensors and modules, if the libraries are there
#
# CMAKE_PREFIX_PATH may name LibTorch's folder, or torch.utils.cmake_prefix_path.
set(libtorch_hints "")
foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
  if(prefix MATCHES "^(.*)/share/cmake/?$")
    list(APPEND libtorch_hints "${CMAKE_MATCH_1}")
  endif()
endforeach()
find_path(LibTorch_INCLUDE_DIR c10/util/Float8_e8m0fnu.h HINTS ${libtorch_hints} PATH_SUFFIXES include)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch REQUIRED_VARS LibTorch_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Put LibTorch on CMAKE_PREFIX_PATH, or let scripts/run install it.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::headers)
  add_library(LibTorch::headers INTERFACE IMPORTED)
  target_include_directories(LibTorch::headers INTERFACE "${LibTorch_INCLUDE_DIR}")

  cmake_path(GET LibTorch_INCLUDE_DIR PARENT_PATH libtorch_root)
  find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS "${libtorch_root}/lib")
  find_library(LibTorch_C10_LIBRARY c10 HINTS "${libtorch_root}/lib")
  if(LibTorch_CPU_LIBRARY AND LibTorch_C10_LIBRARY)
    add_library(LibTorch::cpu INTERFACE IMPORTED)
    target_include_directories(LibTorch::cpu INTERFACE "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
    target_link_libraries(LibTorch::cpu INTERFACE
      LibTorch::headers "${LibTorch_CPU_LIBRARY}" "${LibTorch_C10_LIBRARY}")
  endif()
endif()
