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
// Likewise for a slice of another storage, as safetensors and torch.load make of a mapped file.
bool is_slice(const c10::DataPtr& pointer);
void learn_slices(const c10::DataPtr& example);
void manage_slice(c10::DataPtr& pointer);
bool is_managed_slice(const c10::DataPtr& pointer);
// Frees memory of either kind, if the runtime kept it beyond its storage's death.
void free_unmanaged(void* data);

}  // namespace ebbtide
