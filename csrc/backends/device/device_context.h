#pragma once

#include "backends/device/device_budget.h"
#include "backends/device/host/host_tier.h"
#include "engine/engine.h"

namespace ebbtide {

// What a device's side of the engine asks of the framework, under the engine's lock.
class DeviceFramework : public Framework {
 public:
  // Makes it an ordinary storage again, over these bytes.
  virtual void restore(void* handle, std::unique_ptr<Buffer> buffer) = 0;

  // The allocator's cap has two parts, since only the second may wait for the program.
  virtual void set_cap(Bytes /*size*/) {}
  virtual void apply_cap() {}  // without the lock

  // The large storages that can never move, such as DDP's buckets.
  virtual std::vector<os::Span> blocks_left_alone() { return {}; }

 protected:
  ~DeviceFramework() = default;
};

// One device's part in a session.
struct DeviceSession {
  DeviceSession(const SessionOptions& options, const EngineSession::Parts& parts, Device& device,
                const BlockMap<DeviceBlock>& blocks, std::shared_ptr<HostStore> store, bool tuned,
                const int& running_kernels)
      : host(device, blocks, options, std::move(store), tuned),
        budget(options, parts.storages, device, running_kernels),
        state(options, parts, budget, host) {}

  HostTier host;
  DeviceBudget budget;
  EngineSession state;
};

// What the parts of a device's back end share, under the engine's lock.
struct DeviceContext {
  Engine& engine;
  Device& device;
  DeviceFramework& framework;
  BlockMap<DeviceBlock> blocks{};
  int running_kernels = 0;
  std::shared_ptr<DeviceSession> session{};  // the engine's current one

  // It releases the lock.
  void cap_allocator(Bytes size) {
    framework.set_cap(size);
    engine.lock().unlocked([&] { framework.apply_cap(); });
  }

  DeviceBudget& budget() const { return session->budget; }
  DeviceLink& link() const { return session->host.link(); }
  StorageTable& storages() const { return engine.storages(); }
  bool on_standby() const { return engine.phase() == Engine::Phase::kStandby; }
};

}  // namespace ebbtide
