// Discarding the pages of a private file mapping that nobody has stored to.
#pragma once

#include "os/gate.h"
#include "os/mappings.h"

namespace ebbtide::clean_pages {

// If the span is `writable`, each part is read-only from its check to its discarding, some tens of
// microseconds. A thread that stores to it then waits in the guards' signal handler, which must be
// installed, and a system call gets EFAULT.
void discard(os::gate::Closed& gate, os::PageMap& pages, os::Span span, bool writable) noexcept;

// For the signal handler, at a fault that no guard explains. Returns whether to try the access
// again, after waiting for the protection to lift.
bool may_explain_fault() noexcept;

}  // namespace ebbtide::clean_pages
