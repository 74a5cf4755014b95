cmake_minimum_required(VERSION 3.25)
if(SKBUILD)
  include(cmake/WheelToolchain.cmake)
endif()
file(STRINGS src/python/ckavg/__init__.py version REGEX "^__version__ = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(ckavg VERSION ${version} DESCRIPTION "A checkpoint averager" LANGUAGES CXX)

option(CKAVG_TESTS "Build the tests and the benchmark's programs" OFF)
option(CKAVG_LIBTORCH "Build ckavg::libtorch, the at::Tensor API" ON)
option(CKAVG_REMOTE "Build the transport for s3://, hf:// and https://" ON)
option(CMAKE_UNITY_BUILD "Compile several files as one, which is quicker for a whole build" ON)
option(CKAVG_PRECOMPILE_HEADERS "Parse the libraries' headers once, and not for every unit" OFF)
option(CKAVG_OPTIMISE_HOT_FOLDERS "In an unoptimised build, use -O1 for the code that tests run most" OFF)
option(CKAVG_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
# Programs look for the transport on their search path, when they meet the first URL.
set(transport_folder "${PROJECT_BINARY_DIR}/lib/ckavg")
list(APPEND CMAKE_BUILD_RPATH "${transport_folder}")

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)

# A fused multiply-add rounds once where two operations round twice, which would change the bits.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wshadow -Wconversion
                    -Wno-missing-field-initializers $<$<BOOL:${CKAVG_WERROR}>:-Werror>)

add_subdirectory(src)
include(cmake/Install.cmake)
if(CKAVG_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
