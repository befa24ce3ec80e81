// What the other threads of this process are doing, as /proc shows it.
#pragma once

#include <optional>
#include <vector>

#include "os/os.h"

namespace ebbtide::os {

// If the thread is asleep in a system call: the buffers that this call may still fill. Nothing if
// it is running, or stopped at a page fault. Where the kernel will not say, it counts as asleep.
std::optional<std::vector<Span>> buffers_of_sleeping_thread(std::uint64_t thread);

bool on_main_thread() noexcept;

}  // namespace ebbtide::os
