// Addresses of device storages in the hands of code that no hook sees, such as a Triton kernel.
#pragma once

#include <c10/core/StorageImpl.h>

#include <span>

namespace ebbtide {

// Loads the storage, counts it as written, and holds it in place until this thread has run another
// operator on some tensor's bytes, or ends a step. That outranks the budget.
void lend_address(c10::StorageImpl* storage);
// If so, the budget cannot bind the operator that ends them either.
bool loans_pass_the_budget();
void take_back_addresses();
// Also those of its backward passes.
void take_back_addresses_of_the_step();

// Loads them, and leaves them alone from now on.
void disown(std::span<c10::StorageImpl* const> storages, const char* reason);

}  // namespace ebbtide
