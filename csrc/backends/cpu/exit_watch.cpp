#include "backends/cpu/exit_watch.h"

#include <algorithm>
#include <thread>

#include "os/helper_thread.h"
#include "os/process_memory.h"

namespace ebbtide {
namespace {

// Room is made for the first size, and the exit is watched unless there is room for the second.
constexpr Bytes kCodeAtExit = 160 * kMiB;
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

void ExitWatch::note_budget() {
  if (context_.budget().binds_whole_process()) budget_ = context_.budget().total();
}

void ExitWatch::make_room() {
  RamBudget& budget = context_.budget();
  if (!budget.binds_whole_process()) return;
  note_budget();
  budget.trim_heap();
  const Bytes lacking =
      budget.anonymous_overhead() + context_.storages().resident() + kCodeAtExit - budget.total();
  if (lacking > 0) std::ignore = context_.engine.evictor().shed(lacking);
}

void ExitWatch::start() noexcept try {
  const Bytes budget = budget_;
  if (budget == kUnlimited) return;
  context_.pages.memory().arena.set_cap(0);
  const ProcessMemory process;
  const auto is_safe = [&] {
    return process.read().resident + kMostForExit <= std::max(budget, process.high_water_mark());
  };
  if (!os::features().code_release || process.counts_whole_mappings() || is_safe()) return;
  os::trim_heap();
  os::release_code();
  if (!is_safe()) std::thread(release_code_until_the_end, budget).detach();
} catch (const std::exception&) {
  // The exit goes on unwatched.
}

}  // namespace ebbtide
