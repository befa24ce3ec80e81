// Programs compare addresses to tell whether two tensors share memory. But within one step, a
// device storage may come to lie where another was, or be asked for in two places. So each has an
// identity for the step: a range of numbers that no other live storage has.
#pragma once

#include <c10/core/StorageImpl.h>

#include <cstdint>

namespace ebbtide {

// The start of that range, for a storage that is in place. It is the first address that the storage
// was seen at, unless another one that lives was seen there before.
std::uintptr_t address_identity(c10::StorageImpl* storage);
void forget_address_identities();

}  // namespace ebbtide
