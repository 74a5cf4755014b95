# What every target of ours needs in order to include the private headers.
add_library(ckavg_internal INTERFACE)
target_include_directories(ckavg_internal INTERFACE . ../include)
target_include_directories(ckavg_internal SYSTEM INTERFACE "${MSGPACK_INCLUDE_DIR}")
target_link_libraries(ckavg_internal INTERFACE fmt::fmt nlohmann_json::nlohmann_json)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
  base/*.cpp os/*.cpp store/*.cpp codec/*.cpp model/*.cpp formats/*.cpp frameworks/*.cpp logs/*.cpp
  engine/*.cpp select/*.cpp recipe/*.cpp plan/*.cpp merge/*.cpp publish/*.cpp commands/*.cpp compat/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/(kernels_vec|convert|os/linux|os/posix)\\.cpp$")
list(FILTER core_sources EXCLUDE REGEX "/store/http/module/")
set(hot_sources "")
if(CKAVG_OPTIMISE_HOT_FOLDERS)
  file(GLOB_RECURSE hot_sources base/*.cpp codec/*.cpp store/*.cpp)
  list(FILTER hot_sources EXCLUDE REGEX "/store/http/module/")
  list(REMOVE_ITEM core_sources ${hot_sources})
endif()
set(small_sources "")
if(CMAKE_BUILD_TYPE STREQUAL "Release" AND NOT CKAVG_OPTIMISE_HOT_FOLDERS)
  file(GLOB_RECURSE small_sources store/*.cpp frameworks/*.cpp select/*.cpp recipe/*.cpp merge/*.cpp
    publish/*.cpp commands/*.cpp compat/*.cpp)
  list(FILTER small_sources EXCLUDE REGEX "/store/http/module/")
  list(REMOVE_ITEM core_sources ${small_sources})
endif()
add_library(ckavg_core STATIC ${core_sources})
add_library(ckavg::ckavg ALIAS ckavg_core)
set_target_properties(ckavg_core PROPERTIES OUTPUT_NAME ckavg EXPORT_NAME ckavg)
target_compile_features(ckavg_core PUBLIC cxx_std_20)
target_include_directories(ckavg_core PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(ckavg_core PRIVATE
  $<BUILD_INTERFACE:ckavg_internal> fmt::fmt ISAL::ISAL ZLIB::ZLIB Snappy::snappy Zstd::Zstd
  LibYAML::LibYAML PCRE2::8BIT OpenSSL::Crypto Threads::Threads ${CMAKE_DL_LIBS})
# So that an installed library's users find the transport.
target_link_options(ckavg_core INTERFACE
  "$<INSTALL_INTERFACE:LINKER:-rpath,$<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}/ckavg>")
target_compile_definitions(ckavg_core PRIVATE CKAVG_VERSION="${PROJECT_VERSION}")

# Most of the compiler's time goes to templates that every file uses. Compiling a folder's files as
# one unit does that work once. So two files of a folder must not give one name to different things.
set_target_properties(ckavg_core PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS core_sources hot_sources small_sources)
  cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE relative)
  string(REGEX MATCH "^(frameworks/trainers|[a-z]+)" folder "${relative}")
  string(REPLACE "/" "_" group "${folder}")
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
endforeach()
# Added last, to be a unit of its own. A test links the POSIX version in place of Linux's.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_sources(ckavg_core PRIVATE os/linux.cpp)
else()
  target_sources(ckavg_core PRIVATE os/posix.cpp)
endif()

if(CKAVG_PRECOMPILE_HEADERS)
  target_precompile_headers(ckavg_core PRIVATE ../cmake/precompiled.h)
endif()

# Compiles some of ckavg_core's folders at another level of optimisation.
function(add_core_objects name level)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(core_libraries ckavg_core LINK_LIBRARIES)
  target_link_libraries(${name} PRIVATE ${core_libraries})
  target_compile_definitions(${name} PRIVATE $<TARGET_PROPERTY:ckavg_core,COMPILE_DEFINITIONS>)
  target_compile_options(${name} PRIVATE ${level})
endfunction()

# Under a sanitizer, optimising more than doubles the time to compile. That pays only for the three
# folders in which the tests spend most of their time. Their objects are linked ahead of all others,
# because the linker keeps the first copy of a template that it meets.
if(hot_sources)
  add_core_objects(ckavg_hot -O1 ${hot_sources})
  target_sources(ckavg_core INTERFACE $<BUILD_INTERFACE:$<TARGET_OBJECTS:ckavg_hot>>)
endif()

# These folders loop over files and options, and never over a tensor's elements. Optimised for size,
# their code is two fifths smaller and compiles sooner, which keeps the wheel small.
if(small_sources)
  add_core_objects(ckavg_small -Os ${small_sources})
  if(CKAVG_PRECOMPILE_HEADERS)
    target_precompile_headers(ckavg_small PRIVATE ../cmake/precompiled.h)
  endif()
  target_sources(ckavg_core PRIVATE $<TARGET_OBJECTS:ckavg_small>)
endif()

# The only parts of the engine that see LibTorch's headers. They are always optimised: see the
# note on flattening in kernels_vec.cpp.
function(add_torch_objects name source)
  add_library(${name} OBJECT ${source})
  target_include_directories(${name} PRIVATE . ../include)
  target_link_libraries(${name} PRIVATE LibTorch::headers)
  target_compile_definitions(${name} PRIVATE NDEBUG)
  target_compile_options(${name} PRIVATE -O3 ${ARGN})
  target_sources(ckavg_core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(add_kernels name table)
  string(TOUPPER ${name} capability)
  add_torch_objects(ckavg_kernels_${name} engine/kernels_vec.cpp ${ARGN})
  target_compile_definitions(ckavg_kernels_${name} PRIVATE CPU_CAPABILITY=${capability}
    CPU_CAPABILITY_${capability} CKAVG_KERNELS=${table} CKAVG_KERNELS_NAME="${name}")
endfunction()

add_torch_objects(ckavg_convert engine/convert.cpp)
add_kernels(default kDefaultKernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 kAvx2Kernels -mavx2 -mfma -mf16c)
  add_kernels(avx512 kAvx512Kernels -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
  # GCC 12 warns of the deliberately undefined vectors in its own AVX-512 header.
  target_compile_options(ckavg_kernels_avx512 PRIVATE
    $<$<AND:$<CXX_COMPILER_ID:GNU>,$<VERSION_LESS:$<CXX_COMPILER_VERSION>,13>>:-Wno-maybe-uninitialized>)
endif()

if(CKAVG_REMOTE)
  add_library(ckavg_transport MODULE store/http/module/module.cpp store/http/module/exchange.cpp)
  set_target_properties(ckavg_transport PROPERTIES CXX_VISIBILITY_PRESET hidden
    LIBRARY_OUTPUT_DIRECTORY "${transport_folder}")
  target_include_directories(ckavg_transport PRIVATE .)
  target_link_libraries(ckavg_transport PRIVATE CURL::libcurl pugixml::pugixml Threads::Threads)
  if(TARGET AwsAuth::AwsAuth)
    target_sources(ckavg_transport PRIVATE store/http/module/aws.cpp)
    target_link_libraries(ckavg_transport PRIVATE AwsAuth::AwsAuth)
  else()
    target_sources(ckavg_transport PRIVATE store/http/module/no_aws.cpp)
  endif()
  add_dependencies(ckavg_core ckavg_transport)
endif()

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_library(ckavg_cli OBJECT ${cli_sources})
target_link_libraries(ckavg_cli PUBLIC ckavg_core PRIVATE ckavg_internal cxxopts::cxxopts)
if(CKAVG_PRECOMPILE_HEADERS AND NOT CMAKE_UNITY_BUILD)
  target_precompile_headers(ckavg_cli PRIVATE ../cmake/precompiled.h)
endif()
target_compile_options(ckavg_cli PRIVATE $<$<CONFIG:Release>:-Os>)
add_executable(ckavg)
target_link_libraries(ckavg PRIVATE ckavg_cli)

if(CKAVG_LIBTORCH)
  if(NOT TARGET LibTorch::cpu)
    message(FATAL_ERROR "LibTorch's libraries were not found. -DCKAVG_LIBTORCH=OFF builds without them.")
  endif()
  add_library(ckavg_libtorch STATIC libtorch/state_dict.cpp libtorch/running_average.cpp)
  add_library(ckavg::libtorch ALIAS ckavg_libtorch)
  set_target_properties(ckavg_libtorch PROPERTIES EXPORT_NAME libtorch UNITY_BUILD OFF)
  target_link_libraries(ckavg_libtorch
    PUBLIC ckavg_core LibTorch::cpu PRIVATE $<BUILD_INTERFACE:ckavg_internal>)
endif()
