# The simulator's core. Its fronts are built on demand, by the Python package beside it.
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp)
add_library(ebbtide_simulator STATIC ${sources})
target_include_directories(ebbtide_simulator PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(ebbtide_simulator PUBLIC Threads::Threads)

# Only so that clang-tidy finds these files in the compile database.
if(EBBTIDE_TORCH_DIR)
  file(GLOB fronts CONFIGURE_DEPENDS cuda/*.cpp kernels/*.cpp cuda_kernels/*.cpp private_use/*.cpp)
  file(GLOB cuda_headers ${EBBTIDE_TORCH_DIR}/../nvidia/*/include)
  add_library(ebbtide_simulator_fronts OBJECT EXCLUDE_FROM_ALL ${fronts})
  target_include_directories(ebbtide_simulator_fronts SYSTEM PRIVATE ${EBBTIDE_TORCH_DIR}/include
    ${cuda_headers} ${EBBTIDE_TORCH_DIR}/../triton/backends/nvidia/include)
  target_link_libraries(ebbtide_simulator_fronts PRIVATE ebbtide_simulator)
endif()
