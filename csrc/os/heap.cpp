// Returning the heap's free memory to the kernel, whichever malloc the process has.
#include <dlfcn.h>
#include <malloc.h>

#include "os/os.h"

namespace ebbtide::os {
namespace {

template <typename Signature>
Signature* find_function(const char* name) noexcept {
  return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name));
}

// Looked up when this library is loaded. dlsym waits for the loader's lock, which a thread may
// hold while it waits for the engine's.
auto* const tcmalloc_release = find_function<void()>("MallocExtension_ReleaseFreeMemory");
auto* const jemalloc_control =
    find_function<int(const char*, void*, std::size_t*, void*, std::size_t)>("mallctl");
auto* const mimalloc_collect = find_function<void(bool)>("mi_collect");
auto* const tbbmalloc_command = find_function<int(int, void*)>("scalable_allocation_command");
// MKL keeps the buffers of finished calls. This is mkl_thread_free_buffers, as torch exports it.
auto* const mkl_free_own_buffers = find_function<void()>("mkl_serv_thread_free_buffers");

constexpr int kTbbCleanAllBuffers = 0;

}  // namespace

void trim_heap() noexcept {
  if (mkl_free_own_buffers != nullptr) mkl_free_own_buffers();
  if (tcmalloc_release != nullptr) tcmalloc_release();
  if (jemalloc_control != nullptr) {
    jemalloc_control("thread.tcache.flush", nullptr, nullptr, nullptr, 0);
    jemalloc_control("arena.4096.purge", nullptr, nullptr, nullptr, 0);  // MALLCTL_ARENAS_ALL
  }
  if (mimalloc_collect != nullptr) mimalloc_collect(true);
  if (tbbmalloc_command != nullptr) tbbmalloc_command(kTbbCleanAllBuffers, nullptr);
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace ebbtide::os
