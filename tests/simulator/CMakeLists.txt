# The simulated accelerator. The torch glue is built on demand, by the Python package beside it.
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp)
add_library(ebbtide_simulator STATIC ${sources})
target_include_directories(ebbtide_simulator PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_libraries(ebbtide_simulator PUBLIC Threads::Threads)
