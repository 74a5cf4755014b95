list(APPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")

find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_package(ISAL REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(cxxopts 3 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(LibTorch REQUIRED)
