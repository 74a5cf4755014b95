add_executable(limit ../scripts/benchmark/limit.cpp)
target_link_libraries(limit PRIVATE Threads::Threads)
add_executable(measure ../scripts/benchmark/measure.cpp)

add_library(faults MODULE support/faults.cpp)
target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})
