// Making room where the rest of the process has a say: code, the heap, mapped files, small tensors,
// operators' scratch, and the limit on addresses.
#include <algorithm>

#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/exit_watch.h"
#include "base/log.h"
#include "engine/refusal.h"

namespace ebbtide {
namespace {

// After an operator that took this much, a malloc that keeps it is asked to give it back.
constexpr Bytes kScratchWorthTrimming = 32 * kMiB;

}  // namespace

bool CpuRuntime::binds_whole_process() const {
  return session_ && !session_->counts_only_its_own();
}

bool CpuRuntime::find_room_once(Lock& lock, Operation& operation, Bytes extra) {
  const auto fits = [&] {
    while (!make_room(lock, extra, operation)) {
      if (!evict_lent(lock, operation, kLastPatience)) return false;
    }
    return true;
  };
  evict_lent(lock, operation, kBriefPatience);
  if (!binds_whole_process()) return fits();
  if (extra > 0) check_addresses(operation, extra);
  ram_budget().relieve_files();
  ram_budget().release_code(false);
  // A cap on storages does not cover scratch.
  const bool counts_scratch = operation.begun && session_->budget().storage_cap() == kUnlimited;
  const Scratch scratch = counts_scratch ? expect_scratch(operation) : Scratch{};
  const bool found = fits() || (binds_whole_process() && ram_budget().release_code(true) && fits());
  if (scratch.most == 0 || !binds_whole_process()) return found;
  if (found) {
    add_spare_scratch(operation, scratch, extra);
  } else if (scratch.least > 0) {
    // It cannot be run from disk to be measured, since its scratch would be in RAM all the same.
    ram_budget().set_aside(operation, 0);
    operation.peak_allocated =
        std::max(operation.peak_allocated, scratch.most + operation.scratch.results);
    throw refusal_of(operation, false);
  }
  return found;
}

// Sets aside what the operation cannot do without, and counts all that it may take in its need.
Scratch CpuRuntime::expect_scratch(Operation& operation) {
  const bool was_watching = ram_budget().watches_scratch();
  ScratchBook::Running& running = ram_budget().running(operation);
  if (running.watched && !was_watching && watchdog_) watchdog_->wake();
  const Scratch scratch = running.expected();
  if (scratch.most == 0) return scratch;
  const Bytes more = scratch.most - std::exchange(running.traced, scratch.most);
  operation.allocated += more;
  operation.peak_allocated += more;
  ram_budget().set_aside(operation, scratch.least);
  return scratch;
}

// The rest may not come, so it gets what room can be had and refuses nothing.
void CpuRuntime::add_spare_scratch(const Operation& operation, Scratch scratch, Bytes extra) {
  for_each_pinned(operation, [&](const Storage& storage) {
    if (storage.must_load()) extra += storage.size();
  });
  const Bytes wanted = scratch.most - scratch.least;
  ram_budget().set_aside(operation, scratch.least + spare_room(wanted, extra));
}

// Evicts until `wanted` bytes are free besides `extra`, or all that can move. Returns how many are.
Bytes CpuRuntime::spare_room(Bytes wanted, Bytes extra) {
  const auto free = [&] { return session_->budget().limit() - storages_.resident() - extra; };
  if (free() < wanted && !try_room(extra + wanted)) {
    std::ignore = session_->evictor().shed(wanted - free());
    if (free() < wanted && binds_whole_process()) ram_budget().release_code(true);
  }
  return std::clamp<Bytes>(free(), 0, wanted);
}

void CpuRuntime::before_end(const Operation& operation) noexcept try {
  memory_.files.end_uses(&operation, session_ ? &ram_budget().process() : nullptr);
  if (!binds_whole_process()) return;
  if (ram_budget().end_scratch(operation) >= kScratchWorthTrimming && operation.scratch.least > 0) {
    ram_budget().trim_heap();
  }
} catch (const std::exception& error) {
  log_debug("could not learn the scratch of ", operation.info.name, ": ", error.what());
}

void CpuRuntime::admit_unmanaged(Operation& operation, Bytes size) {
  Lock lock(mutex_);
  if (!binds_whole_process() || !session_->watching() || operation.replay ||
      operation.context.worker_thread || !(inside_ || operation.context.backward_of_block)) {
    return;
  }
  if (operation.begun) {
    reserve_and_load(lock, operation, size);
    await_loads(operation);
  } else if (!find_room(lock, operation, size)) {
    // They will go on growing, and by how much cannot be known. Doubling finds out in few tries.
    throw refusal(*session_, {.what = operation.info,
                              .need = size > kMiB ? size : 0,
                              .allowance = ram_budget().growth_in_step(),
                              .stranded = session_->evictor().stranded(),
                              .context = operation.context});
  }
  if (session_) memory_.arena.set_cap(session_->budget().limit() - size);
}

// A storage that is swapped or dropped keeps its addresses, so evicting is no help.
void CpuRuntime::check_addresses(const Operation& operation, Bytes size) {
  if (ram_budget().has_addresses_for(size)) return;
  memory_.arena.release_idle();
  ram_budget().trim_heap();
  if (!ram_budget().has_addresses_for(size)) throw ram_budget().lack_of_addresses(operation, size);
}

void CpuRuntime::tidy() {
  memory_.views.drop_pages();
  if (!session_) return;
  ram_budget().trim_heap();
  if (binds_whole_process()) ram_budget().release_files();
}

void CpuRuntime::release_overhead_to_enter() {
  if (!binds_whole_process()) return;
  budget_for_exit_ = session_->budget().total();
  session_->budget().measure();
  // Files first, which costs less than evicting.
  if (session_->budget().limit() < storages_.resident()) ram_budget().release_files();
}

void CpuRuntime::before_exit() noexcept {
  if (budget_for_exit_ == kUnlimited) return;
  memory_.arena.set_cap(0);
  watch_exit(budget_for_exit_);
}

}  // namespace ebbtide
