# The simulated accelerator. The torch glue is built on demand, by the Python package beside it.
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp)
add_library(ebbtide_simulator STATIC ${sources})
target_include_directories(ebbtide_simulator PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(ebbtide_simulator PUBLIC Threads::Threads)

# Only so that clang-tidy finds these files in the compile database.
if(EBBTIDE_TORCH_DIR)
  file(GLOB glue CONFIGURE_DEPENDS torch/*.cpp)
  add_library(ebbtide_simulator_glue OBJECT EXCLUDE_FROM_ALL ${glue})
  target_include_directories(ebbtide_simulator_glue SYSTEM PRIVATE ${EBBTIDE_TORCH_DIR}/include)
  target_link_libraries(ebbtide_simulator_glue PRIVATE ebbtide_simulator)
endif()
