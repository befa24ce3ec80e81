#include "backends/cpu/oversized_storages.h"

#include "engine/refusal.h"

namespace ebbtide {
namespace {

// What an operator may map between two of the watchdog's releases.
constexpr Bytes kRoomForWindow = 64 * kMiB;
// Below this, the room is too small for a window too.
constexpr Bytes kSmallestOversized = 16 * kMiB;

}  // namespace

bool OversizedStorages::is_too_large(Bytes size) const {
  return size >= kSmallestOversized && size > context_.engine.slicer().room() &&
         context_.budget().binds_whole_process() && context_.budget().storage_cap() == kUnlimited;
}

void OversizedStorages::mark(Storage& storage) {
  storage.oversized = true;
  context_.storages().set_unmovable(storage, UnmovableReason::kMapped);
}

// What a batch's operators make is read by products next, so it is refused at once.
Storage* OversizedStorages::allocate(const Operation& operation, Bytes size) {
  const DiskTier& disk = context_.session->disk;
  const OperatorInfo& info = operation.info;
  if (!operation.bound || operation.replay || operation.refused || operation.context.node ||
      operation.argument_bytes > 0 || !info.builtin || info.rereads || info.reorders ||
      info.in_blocks || !is_too_large(size) ||
      disk.capacity().space - context_.storages().swapped() < size) {
    return nullptr;
  }
  std::unique_ptr<PageBlock> block;
  try {
    block = PageBlock::allocate_swapped_out(context_.memory(), round_up(size, os::page_size()),
                                            *disk.file());
  } catch (const SpillError&) {
    return nullptr;
  }
  const os::Span bytes{block->span().data, size};
  Storage& storage = context_.pages.add(context_.engine, std::move(block), bytes, State::kSwapped);
  mark(storage);
  context_.engine.session().count_sliced(size);
  return &storage;
}

void OversizedStorages::admit(Operation& operation) {
  if (!operation.bound) return;
  for (Pin& pin : operation.pinned) {
    Storage* storage = context_.storages().find(pin.storage);
    if (storage == nullptr || storage->state != State::kSwapped) continue;
    const bool ordinary = storage->unmovable == UnmovableReason::kNone;
    if (!storage->oversized && !(ordinary && !storage->retained && is_too_large(storage->size()))) {
      continue;
    }
    const Bytes touched = pin.touched > 0 ? pin.touched : storage->size();
    const bool picks = operation.info.builtin && operation.info.sparing;
    const bool streams = operation.info.builtin && !operation.info.rereads;
    if (!picks && !streams && touched > context_.engine.slicer().room() / 2) {
      if (ordinary) continue;
      operation.argument_bytes += touched;
      throw refusal_of(context_.engine.session(), operation, false);
    }
    if (ordinary) {
      context_.engine.session().trace_free(*storage);
      operation.argument_bytes -= storage->size();
      mark(*storage);
    }
    operation.scratch.most = std::max(operation.scratch.most, std::min(touched, kRoomForWindow));
    if (pin.written && !pin.allocated && !picks && !std::exchange(pin.sliced, true)) {
      context_.engine.session().count_sliced(touched);
    }
  }
}

void OversizedStorages::release_all() {
  for (Storage& storage : context_.storages().all()) {
    if (std::exchange(storage.oversized, false)) {
      context_.storages().set_unmovable(storage, UnmovableReason::kNone);
    }
  }
}

}  // namespace ebbtide
