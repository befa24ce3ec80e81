#include "cpu/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "cpu/storages.h"
#include "engine_registry.h"
#include "python/python_errors.h"
#include "replay/operator_replay.h"

namespace ebbtide {
namespace {

// Beyond any machine, and safe to add to. The earlier allocator refuses larger requests.
constexpr std::size_t kLargest = std::size_t{1} << 56U;

// Its objects and its node in the graph.
constexpr std::size_t kBesideEachTensor = 1024;

c10::Allocator* earlier = nullptr;
std::atomic<c10::DeleterFnPtr> slice_deleter{nullptr};

Engine::Freed release(void* data) {
  return cpu_engine().on_free(static_cast<std::byte*>(data), Call::current_operation(cpu_engine()));
}

// Also the raw deleter, which gets the earlier allocator's pointers too.
void free_allocated(void* data) {
  const bool aligned = os::address_of(data) % os::page_size() == 0;
  if (aligned && release(data) == Engine::Freed::kDone) {
    c10::profiledCPUMemoryReporter().Delete(data);
  } else {
    earlier->raw_deallocate(data);
  }
}

void free_adopted(void* data) {
  if (release(data) != Engine::Freed::kDone) earlier->raw_deallocate(data);
}

// What keeps each managed slice's base alive, by the slice's address.
struct Slices {
  std::mutex mutex;
  std::multimap<void*, c10::DataPtr> bases;

  static Slices& get() {
    static auto* const instance = new Slices;
    return *instance;
  }

  c10::DataPtr take(void* data) {
    const std::lock_guard lock(mutex);
    auto entry = bases.extract(data);
    return entry ? std::move(entry.mapped()) : c10::DataPtr();
  }
};

// A slice's context is one past its address. If the two were equal, torch would take the storage
// for one that it can copy on write, although it has no allocator.
void free_slice(void* context) {
  void* const data = static_cast<std::byte*>(context) - 1;
  if (release(data) != Engine::Freed::kDone) Slices::get().take(data);
}

// Null if the earlier allocator is to do it, as when there are too many storages.
std::byte* allocate_for(Operation& operation, Bytes size) {
  std::byte* const data = EngineRegistry::cpu().allocate(size, operation);
  if (data == nullptr) EngineRegistry::cpu().admit_unmanaged(operation, size);
  return data;
}

std::byte* allocate_managed(Bytes size) {
  if (Call* call = Call::current(cpu_engine())) {
    return call->in_ram([&](Operation& operation) { return allocate_for(operation, size); });
  }
  static const auto* const info = new OperatorInfo{.name = "An allocation"};
  try {
    std::byte* data = nullptr;
    run_as_operation(*info, [&](Operation& operation) { data = allocate_for(operation, size); });
    return data;
  } catch (...) {
    rethrow_for_python();
  }
}

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t size) override {
    const bool large = std::cmp_greater_equal(size, smallest_in_ram) && size <= kLargest &&
                       cpu_engine().has_work();
    void* data = large ? allocate_managed(static_cast<Bytes>(size)) : nullptr;
    if (data != nullptr) return as_managed(data, size);
    constexpr auto kRelaxed = std::memory_order_relaxed;
    unchecked_small_bytes.store(unchecked_small_bytes.load(kRelaxed) + size + kBesideEachTensor,
                                kRelaxed);
    return earlier->allocate(size);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_allocated; }

  void copy_data(void* to, const void* from, std::size_t count) const override {
    default_copy_data(to, from, count);
  }
};

}  // namespace

void install_allocator() {
  // Before the engine's handlers, so that a fork takes this lock after the engine's.
  const auto unlock = [] { Slices::get().mutex.unlock(); };
  pthread_atfork([] { Slices::get().mutex.lock(); }, unlock, unlock);
  earlier = c10::GetCPUAllocator();
  if (earlier->raw_deleter() == nullptr) earlier = c10::GetDefaultCPUAllocator();
  c10::SetCPUAllocator(new Allocator, std::numeric_limits<std::uint8_t>::max());
}

void admit_small_tensors(Call& call) {
  unchecked_small_bytes.store(0, std::memory_order_relaxed);
  // One that has met a large storage has just been made room for.
  if (call.operation().begun) return;
  call.in_ram([](Operation& operation) {
    EngineRegistry::cpu().admit_unmanaged(operation, kSmallBytesBetweenChecks);
  });
}

c10::DataPtr as_managed(void* data, std::size_t size) {
  c10::profiledCPUMemoryReporter().New(data, size);
  return {data, data, &free_allocated, c10::Device(c10::kCPU)};
}

bool is_managed(const c10::DataPtr& pointer) {
  return pointer.get_deleter() == &free_allocated || pointer.get_deleter() == &free_adopted ||
         is_managed_slice(pointer);
}

bool could_manage(const c10::DataPtr& pointer) {
  return pointer.get() == pointer.get_context() && pointer.get_deleter() == earlier->raw_deleter();
}

// torch gives a slice its base as the context. Only the address of its deleter tells it from
// others.
bool is_slice(const c10::DataPtr& pointer) { return pointer.get_deleter() == slice_deleter.load(); }

void learn_slices(const c10::DataPtr& example) { slice_deleter = example.get_deleter(); }

// Another thread may be reading the address, so that stays in place throughout.
void manage_slice(c10::DataPtr& pointer) {
  void* const data = pointer.get();
  const c10::DeleterFnPtr deleter = pointer.get_deleter();
  Slices& slices = Slices::get();
  const std::lock_guard lock(slices.mutex);
  slices.bases.emplace(data, c10::DataPtr(data, pointer.release_context(), deleter, c10::kCPU));
  pointer = c10::DataPtr(data, static_cast<std::byte*>(data) + 1, &free_slice, c10::kCPU);
}

bool is_managed_slice(const c10::DataPtr& pointer) { return pointer.get_deleter() == &free_slice; }

void free_unmanaged(void* data) {
  c10::DataPtr base = Slices::get().take(data);
  if (!base) return earlier->raw_deallocate(data);
  free_later(c10::Storage(c10::Storage::use_byte_size_t(), 0, std::move(base)));
}

bool try_manage(c10::DataPtr& pointer) {
  return could_manage(pointer) &&
         pointer.compare_exchange_deleter(earlier->raw_deleter(), &free_adopted);
}

}  // namespace ebbtide
