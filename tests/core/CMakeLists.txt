find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(core_tests ${sources})
target_link_libraries(core_tests PRIVATE ebbtide_cpu ebbtide_device ebbtide_simulator GTest::gtest_main)
gtest_discover_tests(core_tests WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} PROPERTIES TIMEOUT 400)
