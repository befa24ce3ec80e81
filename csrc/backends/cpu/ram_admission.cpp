#include "backends/cpu/ram_admission.h"

#include "engine/refusal.h"

namespace ebbtide {
namespace {

// Nothing can interrupt a kernel, so only one that needs no more than this is run on disk to be
// measured. That takes a few seconds at most.
constexpr Bytes kMostMeasured = 512 * kMiB;
constexpr Bytes kMostMeasuredIfReread = 128 * kMiB;
// After an operator that took this much, a malloc that keeps it is asked to give it back.
constexpr Bytes kScratchWorthTrimming = 32 * kMiB;

}  // namespace

void RamAdmission::reserve_and_load(Operation& operation, Bytes extra) {
  // The mapping serves it. Libraries index storages in code that would swallow a refusal.
  if (operation.info.peeks && extra == 0) return;
  if (operation.bound && (operation.refused || !find_room(operation, extra))) refuse(operation);
  // With no session, as in a forked child, the spill file's mapping serves.
  const auto loads = [&] { return engine_.has_session() && !operation.refused; };
  if (loads()) load_in_pause(operation, extra);
  if (!loads()) return;
  engine_.start_loads(operation);
  if (operation.bound && !operation.replay) expect_buffers(operation, extra);
}

bool RamAdmission::find_room(Operation& operation, Bytes extra) {
  while (!find_room_within_budget(operation, extra)) {
    const Bytes needed = extra + bytes_to_load(engine_.storages(), operation);
    // RAM is never compacted, so only a proof can do without.
    if ((operation.proves && operation.tentative) ||
        !budget().grow_by(engine_.evictor().shortfall(needed)))
      return false;
  }
  return true;
}

// A disk that fails is no worse than none: its error counts only if there is no other way.
bool RamAdmission::find_room_within_budget(Operation& operation, Bytes extra) {
  StorageTable& storages = engine_.storages();
  std::optional<SpillError> failure;
  for (int failures = 0;;) {
    try {
      if (find_room_once(operation, extra)) break;
    } catch (const SpillError& error) {
      if (++failures > 2) throw;
      storages.finish_if([](const Storage& storage) { return storage.state == State::kLeaving; });
      context_.session->disk.distrust_beyond(failure ? 0 : storages.swapped());
      if (!failure) failure = error;
      continue;
    }
    if (!context_.session->disk.trust_again()) return false;
    if (failure) throw SpillError(*failure);
  }
  if (failure) disk_failure_ = failure->what();
  return true;
}

bool RamAdmission::find_room_once(Operation& operation, Bytes extra) {
  const auto fits = [&] {
    while (!engine_.make_room(operation, extra)) {
      if (!evict_in_pause(operation, kLastPatience)) return false;
    }
    return true;
  };
  evict_in_pause(operation, kBriefPatience);
  if (!budget().binds_whole_process()) return fits();

  if (extra > 0) check_addresses(operation, extra);
  budget().relieve_files();
  budget().release_code(false);
  // A cap on storages does not cover scratch.
  const bool counts_scratch = operation.begun && budget().storage_cap() == kUnlimited;
  const Scratch scratch = counts_scratch ? expect_scratch(operation) : Scratch{};
  const bool found =
      fits() || (budget().binds_whole_process() && budget().release_code(true) && fits());
  if (scratch.most == 0 || !budget().binds_whole_process()) return found;

  if (found) {
    // The rest of its scratch may not come, so it gets what room can be had and refuses nothing.
    const Bytes spare = spare_room(scratch.most - scratch.least,
                                   extra + bytes_to_load(engine_.storages(), operation));
    budget().set_aside(operation, scratch.least + spare);
  } else if (scratch.least > 0 && !budget().can_grow()) {
    // It cannot be run from disk to be measured, since its scratch would be in RAM all the same.
    budget().set_aside(operation, 0);
    operation.peak_allocated =
        std::max(operation.peak_allocated, scratch.most + operation.scratch.results);
    throw refusal_of(engine_.session(), operation, false);
  }
  return found;
}

// A storage that is swapped or dropped keeps its addresses, so evicting is no help.
void RamAdmission::check_addresses(const Operation& operation, Bytes size) {
  if (budget().has_addresses_for(size)) return;
  context_.memory().arena.release_idle();
  budget().trim_heap();
  if (!budget().has_addresses_for(size)) throw budget().lack_of_addresses(operation, size);
}

// Sets aside what the operation cannot do without, and counts all that it may take in its need.
Scratch RamAdmission::expect_scratch(Operation& operation) {
  const bool was_watching = budget().watches_scratch();
  ScratchBook::Running& running = budget().running(operation);
  if (running.watched && !was_watching) watchdog_.wake();
  const Scratch scratch = running.expected();
  if (scratch.most == 0) return scratch;
  const Bytes more = scratch.most - std::exchange(running.traced, scratch.most);
  operation.allocated += more;
  operation.peak_allocated += more;
  budget().set_aside(operation, scratch.least);
  return scratch;
}

void RamAdmission::end_scratch(const Operation& operation) {
  if (!budget().binds_whole_process()) return;
  const Bytes kept = budget().end_scratch(operation);
  if (kept >= kScratchWorthTrimming && operation.scratch.least > 0) budget().trim_heap();
}

// Evicts until `wanted` bytes are free besides `extra`, or all that can move. Returns how many are.
Bytes RamAdmission::spare_room(Bytes wanted, Bytes extra) {
  const auto free = [&] { return budget().limit() - engine_.storages().resident() - extra; };
  if (free() < wanted && !context_.session->try_room(extra + wanted)) {
    std::ignore = engine_.evictor().shed(wanted - free());
    if (free() < wanted) budget().release_code(true);
  }
  return std::clamp<Bytes>(free(), 0, wanted);
}

void RamAdmission::make_room_for_library(Bytes size) {
  if (!budget().binds_whole_process() || engine_.phase() != Engine::Phase::kEntered) return;
  budget().measure();
  spare_room(size, 0);
  budget().leave_free(size);
}

// When a library first meets a large operator, it takes buffers faster than the watchdog can evict.
// They may not come, so a lack of room for them refuses nothing.
void RamAdmission::expect_buffers(const Operation& operation, Bytes extra) {
  if (engine_.session().tracker().on_track() || !budget().binds_whole_process()) return;
  const Bytes buffers = budget().buffers_for(operation.need());
  if (buffers == 0) return;
  std::ignore = context_.session->try_room(extra + buffers);
  budget().leave_free(buffers);
}

bool RamAdmission::evict_in_pause(const Operation& operation, Seconds patience) {
  if (!engine_.evictor().awaits_pause() || !engine_.ops().may_wait_for_program(operation)) {
    return false;
  }
  const std::unique_ptr<Pause> pause = engine_.ops().pause_program(patience);
  return engine_.evictor().evict_in_pause(*pause);
}

// One that cannot be loaded now is used through its mapping.
void RamAdmission::load_in_pause(Operation& operation, Bytes extra) {
  StorageTable& storages = engine_.storages();
  const auto is_due = [](const Storage& storage) {
    return storage.must_load() && storage.has_external_view();
  };
  bool any = false;
  for_each_pinned(storages, operation,
                  [&](const Storage& storage) { any = any || is_due(storage); });
  if (!any || !engine_.ops().may_wait_for_program(operation)) return;

  std::unique_ptr<Pause> pause = engine_.ops().pause_program(kBriefPatience);
  for_each_pinned(storages, operation, [&](Storage& storage) {
    if (!engine_.has_session() || !is_due(storage) || pause->may_fill(storage.bytes)) return;
    // Another thread may have taken the room meanwhile, and cannot be waited for in a pause.
    if (operation.bound && !context_.session->try_room(storage.size())) return;
    storages.start_in(storage, Reason::kDemand);
    storages.finish(storage);
  });
  pause.reset();
  // The lock was released for the pause, so the room that the caller found may be gone.
  if (operation.bound && !find_room(operation, extra)) refuse(operation);
}

// An operator's scratch shows only as it runs. So that the error can name a budget that is
// enough, a harmless operator runs to its end on mappings of the spill file, and fails there.
void RamAdmission::refuse(Operation& operation) {
  if (!engine_.has_session()) return;
  const StorageTable& storages = engine_.storages();
  const DiskTier& disk = context_.session->disk;
  const Bytes need = operation.need();
  if (!operation.info.pure || operation.replay || operation.context.worker_thread ||
      need > (operation.info.rereads ? kMostMeasuredIfReread : kMostMeasured) || disk.throttled() ||
      disk.capacity().cap - storages.swapped() < storages.resident() + 2 * need) {
    throw refusal_of(engine_.session(), operation, false);
  }
  if (std::exchange(operation.refused, true)) return;
  // Its arguments go too, which leaves the most room for pages between two sheddings.
  const LiftedPins lifted(storages, operation);
  engine_.evictor().evict_all();
  context_.memory().arena.release_idle();
  watchdog_.alert();
}

}  // namespace ebbtide
