#pragma once

#include "backends/cpu/ram_admission.h"

namespace ebbtide {

// Storages that are larger than all the room in RAM, such as a huge embedding table. They stay in
// the spill file, and an operator runs whole over a moving window of their pages. So it needs only
// the rows that it touches. The engine's lock covers it, and may be released to find room.
class OversizedStorages {
 public:
  OversizedStorages(CpuContext& context, RamAdmission& admission)
      : context_(context), admission_(admission) {}

  // Null unless the operation's new storage must, and can, be born in the spill file.
  Storage* allocate(Operation& operation, Bytes size);
  // Before the operation's storages are loaded. Throws BudgetError if it would pass over too much
  // of an oversized one many times, as a matrix product does.
  void admit(Operation& operation);
  // Of a pinned one, before the kernel runs and once it has. They also serve the large storages of
  // a refused operator, which runs on from disk.
  void open_window(Storage& storage, const Operation& operation);
  void close_window(Storage& storage, const Operation& operation) noexcept;
  // They become ordinary swapped storages, for a session with another budget.
  void release_all();

 private:
  bool is_too_large(Bytes size) const;
  void set_oversized(Storage& storage, bool oversized);
  void reconsider(Operation& operation);
  bool find_room_for_mapped(Bytes size);

  CpuContext& context_;
  RamAdmission& admission_;
};

}  // namespace ebbtide
