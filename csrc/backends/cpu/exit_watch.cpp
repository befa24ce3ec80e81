#include "backends/cpu/exit_watch.h"

#include <algorithm>
#include <thread>

#include "os/helper_thread.h"
#include "os/process_memory.h"

namespace ebbtide {
namespace {

constexpr Bytes kMostForExit = 256 * kMiB;
// What the destructors may page in during one release, and while the thread waits for a core.
constexpr Bytes kRoomDuringExit = 64 * kMiB;
constexpr Bytes kCodeWorthReleasing = 4 * kMiB;
constexpr std::chrono::microseconds kPauseDuringExit{200};

// Static objects are being destroyed meanwhile, so it uses none that has a destructor.
void release_code_until_the_end(Bytes budget) noexcept try {
  become_helper_thread("ebbtide-exit");
  const ProcessMemory process;
  for (Bytes least = process.read().file_backed;; std::this_thread::sleep_for(kPauseDuringExit)) {
    const MemoryUse use = process.read();
    least = std::min(least, use.file_backed);
    if (use.resident < budget - kRoomDuringExit || use.file_backed < least + kCodeWorthReleasing) {
      continue;
    }
    os::release_code();
    least = process.read().file_backed;
  }
} catch (const std::exception&) {
  // The exit goes on unwatched.
}

}  // namespace

void watch_exit(Bytes budget) noexcept try {
  const ProcessMemory process;
  const auto is_safe = [&] {
    return process.read().resident + kMostForExit <= std::max(budget, process.high_water_mark());
  };
  if (!os::features().code_release || process.counts_whole_mappings() || is_safe()) return;
  os::trim_heap();
  os::release_code();
  if (!is_safe()) std::thread(release_code_until_the_end, budget).detach();
} catch (const std::exception&) {
  // Likewise.
}

}  // namespace ebbtide
