#pragma once

#include "engine_registry.h"

namespace ebbtide {

// What the user opens: a budget on RAM, or on each of some accelerators. It ends their steps
// together, and the accelerators share its pinned memory and its spill file.
//
// A device is named by the number that `add` returns. Thread-safe, and called without the GIL.
class Session {
 public:
  // A device may be added while the others are entered.
  std::size_t add(c10::Device device, const SessionOptions& options);
  // `existing` are the storages made so far, on any device. `cap_switch` is for AllocatorCap.
  void enter(std::size_t device, std::span<c10::StorageImpl* const> existing, PyObject* cap_switch);
  // As Engine::resize.
  void resize(std::size_t device, const BudgetSize& size);
  void end_step();
  void leave();
  // Brings back up to `room` bytes of its storages.
  void close(std::size_t device, Bytes room);

  Stats stats(std::size_t device);
  // Calls `function` with the device's EngineSession, under its engine's lock.
  template <typename Function>
  auto with_state(std::size_t device, Function function) {
    const Member& member = at(device);
    return member.engine->with_lock([&] { return function(*member.state); });
  }

 private:
  struct Member {
    std::string name;
    Engine* engine;
    EngineSession* state;
    std::shared_ptr<CpuSession> in_ram{};
    // These two are set instead of `in_ram`.
    Accelerator* accelerator = nullptr;
    std::shared_ptr<DeviceSession> on_device{};
  };

  std::span<const Member> members() const { return {members_.data(), count_.load()}; }
  const Member& at(std::size_t device) const {
    TORCH_CHECK_INDEX(device < count_, "ebbtide: the session has no device number ", device);
    return members_[device];
  }
  static void size_lists(const Member& member);
  void enter_accelerator(const Member& member, std::span<c10::StorageImpl* const> existing,
                         PyObject* cap_switch) const;

  // Members never move or change, so reading needs no lock, which a fork could leave held.
  std::array<Member, EngineRegistry::kMostAccelerators> members_{};
  std::atomic<std::size_t> count_ = 0;
  std::mutex adding_;
  std::atomic<bool> in_block_ = false;
};

}  // namespace ebbtide
