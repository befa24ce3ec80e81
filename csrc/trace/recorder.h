#pragma once

#include <unordered_map>

#include "trace/trace.h"

namespace ebbtide {

// Builds the trace of the step in progress.
class Recorder {
 public:
  // The number of operators ever begun. It stamps a storage's birth.
  std::int64_t clock() const { return step_start_ + trace_.size(); }
  const Trace& trace() const { return trace_; }

  void begin_op(std::string_view name, Hash kind, int arguments);
  // The arguments first, in order.
  void add_use(const StorageFacts& storage, bool writes, bool overwrites = false);
  void end_op(Seconds seconds, Bytes scratch, Bytes fixed,
              std::optional<Seconds> replay_seconds = {});

  // For an operator whose time has become known since it ended.
  void retime(OpIndex op, Seconds seconds);
  void note_io(double io) { trace_.ops.back().io = io; }
  void note_rows(Hash key, bool in_blocks) {
    trace_.ops.back().row_key = key;
    trace_.ops.back().in_blocks = in_blocks;
  }
  void note_droppable(const StorageFacts& storage, bool droppable);
  void note_policy(const StorageFacts& storage, SavePolicy policy);
  void note_hidden_use(const StorageFacts& storage);
  void note_free(const StorageFacts& storage);
  // Call for every live storage before `finish`. Returns its lineage.
  Hash note_survivor(const StorageFacts& storage);
  Trace finish();

 private:
  SlotIndex slot_of(const StorageFacts& storage);

  Trace trace_;
  std::int64_t step_start_ = 0;
  std::unordered_map<StorageId, SlotIndex> slots_;  // of live storages
};

}  // namespace ebbtide
