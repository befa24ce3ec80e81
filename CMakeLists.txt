cmake_minimum_required(VERSION 3.24)
project(ebbtide LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Most of a file's time goes on the standard library's and torch's headers, so a target compiles as
# one unit. Its files' private names must therefore differ.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile each target's files together")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

option(EBBTIDE_TESTS "Build the core's tests" OFF)
set(EBBTIDE_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")
set(EBBTIDE_TORCH_DIR "" CACHE PATH "The torch package's folder. Without it, only the core is built")

add_compile_options(-Wall -Wextra)
if(EBBTIDE_SANITIZE)
  add_compile_options(-fsanitize=${EBBTIDE_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${EBBTIDE_SANITIZE})
endif()

add_subdirectory(csrc)
# Optimising takes longer than the other layers' tests do, but the planner's tests are all search.
if(EBBTIDE_SANITIZE MATCHES address)
  target_compile_options(ebbtide_plan PRIVATE -O1)
endif()
if(EBBTIDE_TORCH_DIR)
  add_subdirectory(csrc/torch)
endif()
if(EBBTIDE_TESTS)
  enable_testing()
  add_subdirectory(tests/simulator)
  add_subdirectory(tests/core)
endif()
