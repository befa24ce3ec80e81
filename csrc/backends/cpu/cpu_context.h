#pragma once

#include <functional>

#include "backends/cpu/disk_tier.h"
#include "backends/cpu/ram_budget.h"
#include "base/errors.h"

namespace ebbtide {

// What RAM's side of the engine asks of the framework, under the engine's lock.
class CpuFramework : public Framework {
 public:
  // Arranges that freeing the storage calls Engine::on_free. If it cannot, or there is no
  // `capacity` for another storage, it notes that the storage is left alone.
  virtual bool take_over(const Operand& /*operand*/, bool /*capacity*/) { return false; }
  // Likewise for a part of a larger storage, if `is_suitable` agrees. It is asked once.
  virtual bool take_over_part(const Operand& /*operand*/,
                              const std::function<bool()>& /*is_suitable*/) {
    return false;
  }

 protected:
  ~CpuFramework() = default;
};

// A session in RAM.
struct CpuSession {
  CpuSession(const SessionOptions& options, const EngineSession::Parts& parts, PageStore& pages)
      : threads(options.threads),
        disk(options.disk, pages),
        budget(options, parts.storages, pages.memory()),
        state(options, parts, budget, disk) {}

  // For room that the caller can do without. It waits for no other thread.
  bool try_room(Bytes size) try {
    return state.evictor().make_room(size);
  } catch (const SpillError&) {
    return false;
  }

  const int threads;  // that compute
  DiskTier disk;
  RamBudget budget;
  EngineSession state;
};

// What the parts of the CPU's back end share, under the engine's lock.
struct CpuContext {
  Engine& engine;
  PageStore& pages;
  std::shared_ptr<CpuSession> session;  // the engine's current one

  RamBudget& budget() const { return session->budget; }
  Memory& memory() const { return pages.memory(); }
  StorageTable& storages() const { return engine.storages(); }
};

}  // namespace ebbtide
