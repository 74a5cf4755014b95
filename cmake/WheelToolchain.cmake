# pip brings no C++ libraries. Unless the user names their own, scripts/wheel-dependencies gets them.
# Where that uses conda, this sets `wheel_prefix` to the environment.
if(CMAKE_PREFIX_PATH MATCHES "torch" OR DEFINED ENV{CMAKE_PREFIX_PATH} OR DEFINED LibTorch_INCLUDE_DIR)
  return()
endif()
execute_process(
  COMMAND bash "${CMAKE_CURRENT_LIST_DIR}/../scripts/wheel-dependencies" "${Python_EXECUTABLE}"
          "${CMAKE_BINARY_DIR}/deps"
  OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "\n" ";" found "${found}")
list(POP_FRONT found headers_prefix wheel_prefix)
list(PREPEND CMAKE_PREFIX_PATH ${wheel_prefix} "${headers_prefix}")
if(wheel_prefix)
  set(CMAKE_CXX_COMPILER "${wheel_prefix}/bin/g++")
  # C++20 needs a newer libstdc++ than manylinux_2_28 allows, so the parts that are used are linked
  # in. They stay hidden from the libraries that use the system's own.
  set(CMAKE_CXX_FLAGS_INIT "-ffunction-sections -fdata-sections")
  foreach(kind EXE MODULE)
    set(CMAKE_${kind}_LINKER_FLAGS_INIT "-static-libstdc++ -Wl,--exclude-libs,ALL,--gc-sections")
  endforeach()
endif()
