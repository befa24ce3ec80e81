#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <thread>

#include "backends/cpu/pages/page_block.h"
#include "os/work_queue.h"

namespace ebbtide {

// A thread that holds the budget while no operator runs. It sheds the pages that code such as
// torch.save touches through the spill file's mappings, and those of the program's own mapped
// files. It calls `check`, which sees to other growth and returns how long to sleep. It is told
// whether pages were just shed, and must never wait for the runtime's lock.
class Watchdog {
 public:
  Watchdog(Memory& memory, std::function<Seconds(bool)> check);
  ~Watchdog();

  // Cuts the pause short.
  void wake();
  // Mapped pages are about to be touched: it checks very often until that has stopped.
  void alert();

 private:
  void run();
  bool shed_mapped_pages();
  bool shed_data_pages();

  SpillViews& views_;
  MappedFiles& files_;
  std::function<Seconds(bool)> check_;
  ProcessMemory process_;
  Bytes file_backed_ = 0;  // what is not the spill file
  Bytes left_in_cache_ = 0;
  std::atomic<Seconds> alert_until_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool woken_ = false;
  bool stopping_ = false;
  WorkQueue cache_dropper_{"ebbtide-cache"};
  CompletionPtr cache_dropped_;
  std::thread thread_;
};

}  // namespace ebbtide
