#pragma once

namespace ebbtide {

// Registers a kernel at BackendSelect for every operator, present and future. That key lies below
// autograd, autocast and tensor subclasses, is on in every thread, and changes no choice of kernel.
void install_operator_hook();

}  // namespace ebbtide
