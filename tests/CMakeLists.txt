find_package(GTest REQUIRED CONFIG)

function(add_unit_tests name library)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE support)
  target_link_libraries(${name} PRIVATE ${library} ckavg_internal GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

file(GLOB unit_sources CONFIGURE_DEPENDS */*_test.cpp)
list(FILTER unit_sources EXCLUDE REGEX "/libtorch/[^/]*$")
add_unit_tests(unit_tests ckavg::ckavg ${unit_sources} fuzz/parsers.cpp)
target_compile_definitions(unit_tests PRIVATE CKAVG_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
# GoogleTest's macros are slow to optimise. At -O0, the random histories would lose more time than
# the compiler saves.
target_compile_options(unit_tests PRIVATE $<$<CONFIG:Release>:-O1>)
if(CKAVG_PRECOMPILE_HEADERS AND NOT CMAKE_UNITY_BUILD)
  target_precompile_headers(unit_tests PRIVATE ../cmake/precompiled.h <gmock/gmock.h>)
endif()

if(CKAVG_LIBTORCH)
  add_unit_tests(libtorch_tests ckavg::libtorch libtorch/libtorch_test.cpp libtorch/property_test.cpp)
  target_compile_options(libtorch_tests PRIVATE -O0)  # They spend their time in the libraries.
  add_executable(print_state_dict support/print_state_dict.cpp)
  target_link_libraries(print_state_dict PRIVATE ckavg::libtorch)
endif()

# It links only under clang, with the sanitizers that scripts/fuzz sets.
if(CKAVG_FUZZER)
  add_executable(fuzzer fuzz/fuzzer.cpp fuzz/parsers.cpp)
  target_link_libraries(fuzzer PRIVATE ckavg::ckavg ckavg_internal)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()

# The command with the plain POSIX calls. They come first, so the library's own are never linked.
add_executable(ckavg_posix ../src/os/posix.cpp)
target_link_libraries(ckavg_posix PRIVATE ckavg_cli ckavg_internal)

add_library(faults MODULE support/faults.cpp)
target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})

add_executable(limit ../scripts/benchmark/limit.cpp)
target_link_libraries(limit PRIVATE Threads::Threads Zstd::Zstd)
add_executable(measure ../scripts/benchmark/measure.cpp)
