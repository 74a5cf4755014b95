# aws-c-auth, and those of its sibling libraries that ckavg calls. Defines AwsAuth::AwsAuth.
# Its own package is not used, since that wants the packages of all that it links, down to OpenSSL.
find_path(AwsAuth_INCLUDE_DIR aws/auth/credentials.h)
set(aws_variables "")
set(aws_libraries "")
foreach(part auth sdkutils io common)
  find_library(AwsAuth_${part}_LIBRARY aws-c-${part})
  list(APPEND aws_variables AwsAuth_${part}_LIBRARY)
  list(APPEND aws_libraries "${AwsAuth_${part}_LIBRARY}")
endforeach()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(AwsAuth REQUIRED_VARS AwsAuth_INCLUDE_DIR ${aws_variables})

if(AwsAuth_FOUND AND NOT TARGET AwsAuth::AwsAuth)
  add_library(AwsAuth::AwsAuth INTERFACE IMPORTED)
  target_include_directories(AwsAuth::AwsAuth INTERFACE "${AwsAuth_INCLUDE_DIR}")
  target_link_libraries(AwsAuth::AwsAuth INTERFACE ${aws_libraries})
endif()
