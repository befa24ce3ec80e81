#pragma once

#include <c10/core/Allocator.h>

#include <atomic>

#include "dispatch/call.h"

namespace ebbtide {

// Routes torch's large CPU allocations to the engine. It can never be taken out again, because
// oneDNN looks the allocator up at every free.
void install_allocator();

// What the small tensors that were made since the last check may take. Threads may lose each
// other's additions, which only delays a check, and spares a locked instruction for each tensor.
inline constinit std::atomic<std::size_t> unchecked_small_bytes{0};
inline constexpr std::size_t kSmallBytesBetweenChecks = 1U << 20U;
inline bool small_tensors_are_due() {
  return unchecked_small_bytes.load(std::memory_order_relaxed) >= kSmallBytesBetweenChecks;
}
// Before an operator that has no large argument: evicts as small tensors pile up, or refuses it.
void admit_small_tensors(Call& call);

// For memory that the engine has just allocated.
c10::DataPtr as_managed(void* data, std::size_t size);
// Whether freeing this pointer tells the engine.
bool is_managed(const c10::DataPtr& pointer);
// Makes that so, for memory from the allocator that was there before.
bool try_manage(c10::DataPtr& pointer);
bool could_manage(const c10::DataPtr& pointer);
// Likewise for a slice of another storage, as safetensors and torch.load make of a mapped file.
bool is_slice(const c10::DataPtr& pointer);
void learn_slices(const c10::DataPtr& example);
void manage_slice(c10::DataPtr& pointer);
bool is_managed_slice(const c10::DataPtr& pointer);
// Frees memory of either kind, if the engine kept it beyond its storage's death.
void free_unmanaged(void* data);

}  // namespace ebbtide
