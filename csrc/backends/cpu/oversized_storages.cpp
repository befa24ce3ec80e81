#include "backends/cpu/oversized_storages.h"

#include "engine/refusal.h"

namespace ebbtide {
namespace {

// Below this, the room is too small for a window too.
constexpr Bytes kSmallestOversized = 16 * kMiB;
// An operator that jumps about would take minutes in a window, only to be refused.
constexpr std::int64_t kMostMovesIfRefused = 50'000;

// Whether it passes over its memory once, or only picks from it.
bool streams(const OperatorInfo& info) { return info.builtin && (info.sparing || !info.rereads); }

bool needs_window(const Storage& storage, const Operation& operation) {
  const bool on_disk =
      storage.oversized || (operation.refused && storage.size() >= kSmallestOversized);
  return on_disk && streams(operation.info) && !operation.info.peeks;
}

}  // namespace

bool OversizedStorages::is_too_large(Bytes size) const {
  return size >= kSmallestOversized && size > context_.engine.session().room() &&
         context_.budget().binds_whole_process() && context_.budget().storage_cap() == kUnlimited;
}

void OversizedStorages::set_oversized(Storage& storage, bool oversized) {
  storage.oversized = oversized;
  context_.storages().set_unmovable(storage,
                                    oversized ? UnmovableReason::kMapped : UnmovableReason::kNone);
}

// What a batch's operators make is read by products next, so it is refused at once.
Storage* OversizedStorages::allocate(Operation& operation, Bytes size) {
  const OperatorInfo& info = operation.info;
  const Bytes rounded = round_up(size, os::page_size());
  const auto has_space = [&] {
    return context_.session->disk.capacity().space - context_.storages().swapped() >= rounded;
  };
  if (!operation.bound || operation.replay || operation.refused || operation.context.node ||
      operation.argument_bytes > 0 || !info.builtin || info.rereads || info.reorders ||
      info.in_blocks || !is_too_large(size) || !has_space()) {
    return nullptr;
  }
  // Releasing the libraries' code may still make the room.
  if (admission_.find_room_within_budget(operation, rounded) || !has_space()) return nullptr;
  std::unique_ptr<PageBlock> block;
  try {
    block =
        PageBlock::allocate_swapped_out(context_.memory(), rounded, *context_.session->disk.file());
  } catch (const SpillError&) {
    return nullptr;
  }
  const os::Span bytes{block->span().data, size};
  Storage& storage = context_.pages.add(context_.engine, std::move(block), bytes, State::kSwapped);
  set_oversized(storage, true);
  context_.engine.session().count_sliced(size);
  return &storage;
}

// The room changes, and a storage may be older than the session.
void OversizedStorages::reconsider(Operation& operation) {
  StorageTable& storages = context_.storages();
  const auto must_stay = [&](const Storage& storage) {
    return storage.must_load() && storage.traced() && !storage.retained &&
           is_too_large(storage.size());
  };
  bool any = false;
  for_each_pinned(storages, operation, [&](Storage& storage) {
    if (storage.oversized && storage.pins == 1 && !operation.pin_of(storage)->allocated &&
        storage.size() < operator_share(context_.engine.session().room())) {
      set_oversized(storage, false);
      operation.argument_bytes += storage.size();
    }
    any = any || must_stay(storage);
  });
  if (!any || admission_.find_room_within_budget(operation, 0)) return;
  for_each_pinned(storages, operation, [&](Storage& storage) {
    if (!must_stay(storage)) return;
    context_.engine.session().trace_free(storage);
    operation.argument_bytes -= storage.size();
    set_oversized(storage, true);
  });
}

bool OversizedStorages::find_room_for_mapped(Bytes size) {
  const auto lacking = [&] { return size - context_.engine.session().room(); };
  while (lacking() > 0) {
    if (!context_.budget().grow_by(lacking())) return false;
  }
  return true;
}

void OversizedStorages::admit(Operation& operation) {
  if (!operation.bound || operation.info.peeks) return;
  reconsider(operation);
  Bytes mapped = 0;
  for (Pin& pin : operation.pinned) {
    const Storage* storage = context_.storages().find(pin.storage);
    if (storage == nullptr || !storage->oversized) continue;
    const Bytes touched = pin.touched > 0 ? pin.touched : storage->size();
    if (streams(operation.info)) {
      mapped += Guard::window_size(context_.session->threads);
    } else if (!find_room_for_mapped(mapped += touched)) {
      operation.argument_bytes += mapped;
      throw refusal_of(context_.engine.session(), operation, false);
    }
    if (pin.written && !operation.info.sparing && !std::exchange(pin.sliced, true)) {
      context_.engine.session().count_sliced(touched);
    }
  }
  operation.scratch.least = std::max(operation.scratch.least, mapped);
  operation.scratch.most = std::max(operation.scratch.most, mapped);
}

// A system call on a page outside the window would fail. So the watchdog alone serves a storage
// whose address another thread may be passing to one, as torch.save does.
void OversizedStorages::open_window(Storage& storage, const Operation& operation) {
  if (!needs_window(storage, operation) || storage.has_external_view()) return;
  const bool address_is_out = storage.address_taken || storage.held > 0;
  if (!address_is_out || context_.engine.framework().program().single_threaded()) {
    context_.pages.block_of(storage).open_window(
        context_.session->threads, storage.oversized ? kUnlimited : kMostMovesIfRefused);
  }
}

void OversizedStorages::close_window(Storage& storage, const Operation& operation) noexcept {
  // Another thread's operator may still be using an oversized one.
  if (storage.oversized ? storage.pins == 1 : operation.refused)
    context_.pages.block_of(storage).close_window();
}

void OversizedStorages::release_all() {
  for (Storage& storage : context_.storages().all()) {
    if (!storage.oversized) continue;
    context_.pages.block_of(storage).close_window();
    set_oversized(storage, false);
  }
}

}  // namespace ebbtide
