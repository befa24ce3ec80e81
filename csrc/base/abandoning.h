// Ending a long transfer early. The thread that runs it checks between chunks of I/O.
#pragma once

#include <atomic>
#include <stdexcept>

namespace ebbtide {

// Like any failure of a transfer, it leaves the block as it was.
struct Abandoned : std::runtime_error {
  Abandoned() : std::runtime_error("the transfer is no longer wanted") {}
};

// Set by a thread for the job that it is running. Any thread may raise the flag.
inline thread_local constinit const std::atomic<bool>* abandon_flag = nullptr;

inline void stop_if_abandoned() {
  if (abandon_flag != nullptr && *abandon_flag) throw Abandoned();
}

}  // namespace ebbtide
