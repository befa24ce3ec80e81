#pragma once

#include <c10/core/Allocator.h>

namespace ebbtide {

// Routes torch's large CPU allocations to the runtime. It can never be taken out again, because
// oneDNN looks the allocator up at every free.
void install_allocator();

// For memory that the runtime has just allocated.
c10::DataPtr as_managed(void* data, std::size_t size);
// Whether freeing this pointer tells the runtime.
bool is_managed(const c10::DataPtr& pointer);
// Makes that so, for memory from the allocator that was there before.
bool try_manage(c10::DataPtr& pointer);
bool could_manage(const c10::DataPtr& pointer);
// Frees such memory, if the runtime kept it beyond its storage's death.
void free_unmanaged(void* data);

}  // namespace ebbtide
