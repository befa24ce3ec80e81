# One target a layer. A layer's include path holds only itself and the layers that it links, so
# an include that points upwards does not compile.
find_package(Threads REQUIRED)

function(ebbtide_layer name)
  set(include_root ${CMAKE_CURRENT_BINARY_DIR}/include_${name})
  file(MAKE_DIRECTORY ${include_root})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${name} ${include_root}/${name} SYMBOLIC)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_library(ebbtide_${name} STATIC ${sources})
  target_include_directories(ebbtide_${name} PUBLIC ${include_root})
  target_link_libraries(ebbtide_${name} PUBLIC ${ARGN})
endfunction()

ebbtide_layer(base Threads::Threads)
ebbtide_layer(memory ebbtide_base)
ebbtide_layer(transfer ebbtide_memory)
ebbtide_layer(device ebbtide_transfer)
ebbtide_layer(trace ebbtide_base)
ebbtide_layer(plan ebbtide_trace)
ebbtide_layer(runtime ebbtide_plan ebbtide_transfer)
ebbtide_layer(cpu ebbtide_runtime)
ebbtide_layer(accelerator ebbtide_runtime ebbtide_device)
