# pip brings no C++ libraries. Unless the user names their own, scripts/wheel-dependencies gets them
# and prints the prefix, and then the compiler if it brought one.
if(CMAKE_PREFIX_PATH MATCHES "torch" OR DEFINED ENV{CMAKE_PREFIX_PATH} OR DEFINED LibTorch_INCLUDE_DIR)
  return()
endif()
execute_process(COMMAND bash "${CMAKE_CURRENT_LIST_DIR}/../scripts/wheel-dependencies" "${Python_EXECUTABLE}"
  OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "\n" ";" found "${found}")
list(POP_FRONT found prefix compiler)
list(PREPEND CMAKE_PREFIX_PATH "${prefix}")
if(compiler)
  set(CMAKE_CXX_COMPILER "${compiler}")
endif()
