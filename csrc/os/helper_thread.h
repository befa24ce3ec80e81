// What each of the engine's own threads does when it starts.
#pragma once

namespace ebbtide {

// Names the calling thread, leaves signals to the program's own threads, and asks for short time
// slices, so that it runs soon after it wakes even when every core is computing.
//
// It also allocates the thread's thread-local data. For a library that was loaded with dlopen,
// glibc does that at first use, and ends the process if the heap is full then.
void become_helper_thread(const char* name) noexcept;

// `touch` uses the thread-local data of the other libraries that helper threads call.
void set_thread_locals_hook(void (*touch)()) noexcept;

}  // namespace ebbtide
