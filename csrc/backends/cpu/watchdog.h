#pragma once

#include <condition_variable>
#include <thread>

#include "backends/cpu/private_views.h"

namespace ebbtide {

// A thread that holds the budget while no operator runs. It evicts as other memory grows, sheds the
// pages that code such as torch.save touches through mappings, and frees idle memory.
//
// It runs while the engine has a session, and never waits for the engine's lock.
class Watchdog {
 public:
  Watchdog(CpuContext& context, PrivateViews& private_views)
      : context_(context),
        views_(context.memory().views),
        files_(context.memory().files),
        private_views_(private_views) {}
  ~Watchdog() { stop(); }

  void start();
  void stop();
  // Cuts the pause short.
  void wake();
  // Mapped pages are about to be touched: it checks very often until that has stopped.
  void alert();

 private:
  void run();
  bool shed_mapped_pages();
  bool shed_data_pages();
  // These return how long to sleep. The second needs the engine's lock.
  Seconds check(bool pages_were_shed);
  Seconds hold_budget(bool pages_were_shed, Seconds idle);
  void release_unneeded_pages();

  CpuContext& context_;
  SpillViews& views_;
  MappedFiles& files_;
  PrivateViews& private_views_;

  // These are its thread's.
  std::unique_ptr<ProcessMemory> process_;
  Bytes file_backed_ = 0;  // what is not the spill file
  Bytes left_in_cache_ = 0;
  Seconds last_release_ = 0;
  Seconds last_check_ = 0;
  Seconds resumed_at_ = 0;
  std::unique_ptr<WorkQueue> cache_dropper_;
  CompletionPtr cache_dropped_;

  std::atomic<Seconds> alert_until_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool woken_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ebbtide
