# The adapter: the only C++ that includes torch. It is tied to one exact torch build.
# find_package(Torch) demands a CUDA toolkit, so the paths come from the torch package itself.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_engine MODULE ${sources})
set_target_properties(_engine PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# In parts, which bounds the compiler's memory. The linter sees it whole, and so any clash of names.
if(NOT EBBTIDE_TESTS)
  set_target_properties(_engine PROPERTIES UNITY_BUILD_BATCH_SIZE 8)
endif()
target_include_directories(_engine PRIVATE .)
target_include_directories(_engine SYSTEM PRIVATE ${EBBTIDE_TORCH_DIR}/include)
target_link_directories(_engine PRIVATE ${EBBTIDE_TORCH_DIR}/lib)
target_link_libraries(_engine PRIVATE ebbtide_cpu ebbtide_device c10 torch_cpu)
