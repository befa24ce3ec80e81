// Addresses of device storages in the hands of code that no hook sees, such as a Triton kernel.
// backends/device/loans.h says how long they last.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/util/FunctionRef.h>

#include <span>

#include "backends/device/loans.h"
#include "engine/operation.h"
#include "thread_flag.h"

namespace ebbtide {

struct Accelerator;

// Loads the storage, counts it as written, and holds it in place for this thread. Within an
// operator, that operator's own storages are held only until it ends.
void lend_address(c10::StorageImpl* storage, Loans::Kind kind);
// Likewise, but Python code in a custom operator may keep an address, so it outlasts the operator.
void lend_address_to_python(c10::StorageImpl* storage, Loans::Kind kind);
// torch's materializer, which reports that C++ code takes a storage's address.
void on_device_address_taken(c10::StorageImpl* storage);

// Around each outermost operator of this thread.
void before_device_operator(Accelerator& accelerator);
// Once its results are taken over, and before it ends.
void extend_addresses_past(Accelerator& accelerator, Operation& operation);
void after_device_operator(Accelerator& accelerator);
void take_back_addresses_of_the_step();

// While one lives, the materializer ignores this storage on this thread: its loan is made already.
class AlreadyLent {
 public:
  explicit AlreadyLent(c10::StorageImpl* storage) : outer_(std::exchange(storage_, storage)) {}
  AlreadyLent(const AlreadyLent&) = delete;
  AlreadyLent& operator=(const AlreadyLent&) = delete;
  ~AlreadyLent() { storage_ = outer_; }

  static c10::StorageImpl* storage() { return storage_; }

 private:
  static inline thread_local constinit c10::StorageImpl* storage_ = nullptr;
  c10::StorageImpl* const outer_;
};

// While one lives, an address that C++ code takes inside an operator outlasts that operator.
class LastingAddresses : public ThreadFlag<LastingAddresses> {};

// While one lives, the running operator keeps no address of its storages, whoever takes them.
class InSelfContainedKernel : public ThreadFlag<InSelfContainedKernel> {};

// Loads a storage, and holds it in place for as long as this lives, whatever the budget needs.
class HeldAddress {
 public:
  // `take` runs once the storage is in place.
  HeldAddress(c10::StorageImpl* storage, c10::function_ref<void()> take);
  HeldAddress(const HeldAddress&) = delete;
  HeldAddress& operator=(const HeldAddress&) = delete;
  ~HeldAddress();

 private:
  // Set if the storage was not managed, and so must not be taken over meanwhile.
  c10::StorageImpl* unmanaged_ = nullptr;
  c10::Device device_;
};

// Calls `work` as one operator that reads and writes these storages. `info` lives for ever. It is
// an operator on their devices or, since it may make and fill tensors there, on all that are
// managed.
enum class Reach { kItsDevices, kAllDevices };
void run_as_device_operator(const OperatorInfo& info, std::span<c10::StorageImpl* const> storages,
                            Reach reach, c10::function_ref<void()> work);

// Loads them, and leaves them alone from now on.
void disown(std::span<c10::StorageImpl* const> storages, const char* reason);

}  // namespace ebbtide
