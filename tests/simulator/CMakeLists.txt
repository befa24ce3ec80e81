# The simulator. As a project of its own, which _build.py makes of it, it builds the libraries that
# go under torch. As a part of ebbtide's, it gives the core to the engine's tests.
cmake_minimum_required(VERSION 3.24)
project(ebbtide_simulator LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_CXX_EXTENSIONS OFF)
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
  # Most of the time goes on torch's headers, so each folder compiles as one unit.
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
  add_compile_options(-O1 -Wall -Wextra)
endif()

foreach(folder core cuda kernels cuda_kernels private_use)
  file(GLOB ${folder} CONFIGURE_DEPENDS ${folder}/*.cpp)
endforeach()

add_library(ebbtide_simulator STATIC ${core})
target_include_directories(ebbtide_simulator PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_link_options(ebbtide_simulator PUBLIC -pthread)

if(NOT EBBTIDE_TORCH_DIR)
  return()
endif()

# NVIDIA's wheels leave out the compiler's part of the runtime's headers, which Triton ships.
cmake_path(GET EBBTIDE_TORCH_DIR PARENT_PATH packages)
file(GLOB cuda_headers ${packages}/nvidia/*/include ${packages}/triton/backends/nvidia/include)
add_library(simulator_headers INTERFACE)
target_include_directories(simulator_headers INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_include_directories(simulator_headers SYSTEM INTERFACE
  ${EBBTIDE_TORCH_DIR}/include ${cuda_headers})

if(NOT PROJECT_IS_TOP_LEVEL)
  # Only so that clang-tidy finds these files in the compile database, as one unit.
  add_library(simulator_fronts OBJECT EXCLUDE_FROM_ALL
    ${cuda} ${kernels} ${cuda_kernels} ${private_use})
  target_link_libraries(simulator_fronts PRIVATE simulator_headers)
  return()
endif()

# This folder goes on PYTHONPATH, so no name in it may be a module's.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
set(whole_core $<LINK_LIBRARY:WHOLE_ARCHIVE,ebbtide_simulator>)

add_library(kernels OBJECT ${kernels})
target_link_directories(kernels PUBLIC ${EBBTIDE_TORCH_DIR}/lib)
target_link_libraries(kernels PUBLIC simulator_headers c10 torch_cpu)

add_library(private_use MODULE ${private_use})
target_link_libraries(private_use PRIVATE kernels ${whole_core})
set_target_properties(private_use PROPERTIES OUTPUT_NAME private-use)

add_library(cuda SHARED ${cuda})
target_link_libraries(cuda PRIVATE simulator_headers ${whole_core})

# Programs open NVML by this name. Its functions are in the library above.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(nvidia-ml SHARED ${CMAKE_BINARY_DIR}/empty.cpp)
target_link_options(nvidia-ml PRIVATE LINKER:--no-as-needed)
target_link_libraries(nvidia-ml PRIVATE cuda)
set_target_properties(cuda nvidia-ml PROPERTIES SUFFIX .so.1)

add_library(cuda-kernels MODULE ${cuda_kernels})
target_link_libraries(cuda-kernels PRIVATE kernels cuda c10_cuda)

# torch calls this entry point as it is imported.
set(plugin ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/emulated_cuda-1.dist-info)
file(CONFIGURE OUTPUT ${plugin}/METADATA CONTENT "Name: emulated_cuda\nVersion: 1\n")
file(CONFIGURE OUTPUT ${plugin}/entry_points.txt
  CONTENT "[torch.backends]\nemulated = simulator:cuda\n")

add_custom_target(emulated_cuda DEPENDS cuda-kernels nvidia-ml)
