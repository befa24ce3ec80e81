// Stretches of the program that the engine treats specially, in their backward pass too. Autograd
// numbers its nodes as it makes them, so a stretch is remembered as a range of those numbers and
// the graph itself is never touched.
#pragma once

#include "engine/operation.h"

namespace ebbtide {

void enter_block();
void leave_block();

// These nest, on each thread. The outermost gives the region its name.
void enter_opaque(const std::string& name);
void leave_opaque();

bool in_backward_pass();
// Empty outside a backward pass.
std::optional<NodeNumber> current_node();
Context current_context();
// For an operator on the accelerator, whose backward passes run on a thread of its own.
Context device_context();

}  // namespace ebbtide
