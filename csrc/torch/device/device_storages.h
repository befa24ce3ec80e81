// torch's storages on the accelerators, as each engine sees them.
//
// A managed storage's DataPtr has the engine's deleter, and its block's name as context. It points
// to the bytes while they are resident, and otherwise to an address that no device can map.
#pragma once

#include "backends/device/device_backend.h"
#include "compat.h"
#include "device/allocator_cap.h"
#include "tensor_form.h"

namespace ebbtide {

class TorchDeviceFramework final : public DeviceFramework {
 public:
  TorchDeviceFramework(c10::Device device, AllocatorCap& cap) : device_(device), cap_(cap) {}

  std::unique_ptr<Owner> own(void* handle) override;
  void restore(void* handle, std::unique_ptr<Buffer> buffer) override;
  bool reports_addresses() const override { return compat::kHasMaterializer<>; }
  BytesByReason left_alone() override;
  std::vector<os::Span> blocks_left_alone() override;
  Program& program() override;
  TensorForm form_of(const Operand& operand, bool is_result) override {
    return form_of_tensor(operand, is_result);
  }
  void set_cap(Bytes size) override { cap_.set_size(size); }
  void apply_cap() override { cap_.update(); }

 private:
  const c10::Device device_;
  AllocatorCap& cap_;
};

// The start of that many addresses that fault. Each call gives others, because some code tells
// storages apart by their addresses.
void* next_nowhere(Bytes size);

// Empty unless the engine manages it.
std::optional<Operand> as_device_operand(c10::StorageImpl* storage, bool writes);
// Takes it over first, if it is large and plain and a session is at work.
std::optional<Operand> manage(c10::StorageImpl* storage, bool writes, DeviceBackend::Origin origin);
// It will not be taken over. `reason` lives for ever.
void leave_alone(c10::StorageImpl* storage, const char* reason);
// Nor is a storage whose count of exports is above zero.
void count_export(c10::StorageImpl* storage, int change);
// Gives an empty storage that many bytes in the tier below.
void place_below(c10::StorageImpl* storage, Bytes size, const SessionOptions& options);
// Gives an empty storage a new block, which is not resident.
void attach(c10::StorageImpl* storage, DeviceBlock& block);

}  // namespace ebbtide
