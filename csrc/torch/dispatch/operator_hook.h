#pragma once

#include <string>

namespace ebbtide {

// Registers a kernel at BackendSelect for every operator, present and future. That key lies below
// autograd, autocast and tensor subclasses, is on in every thread, and changes no choice of kernel.
void install_operator_hook();

// The dispatcher tells of new operators under its own lock, so they wait for the next hook to call
// this. It costs one load if there are none.
void hook_new_operators();

// For an operator that may be called before any other: hooks those of its overloads that are new
// and take tensors. The rest are left for later, since their library may be half registered.
void hook_new_operator(const std::string& name);

// A hook keeps the dispatcher's entry for a removed operator alive, and with it a dead Python
// object that the next definition would inherit. Call this before an operator is defined.
void unhook_removed_operators();

}  // namespace ebbtide
