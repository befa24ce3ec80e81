#pragma once

#include "backends/cpu/cpu_context.h"

namespace ebbtide {

// Storages that are larger than all the room in RAM, such as a huge embedding table. They stay in
// the spill file, and an operator runs over their mappings while the watchdog sheds the pages
// behind it. So it needs only the rows that it touches. The engine's lock covers it.
class OversizedStorages {
 public:
  explicit OversizedStorages(CpuContext& context) : context_(context) {}

  // Null unless the operation's new storage must, and can, be born in the spill file.
  Storage* allocate(const Operation& operation, Bytes size);
  // Before the operation's storages are loaded. Throws BudgetError if it would pass over an
  // oversized one many times, as a matrix product does.
  void admit(Operation& operation);
  // They become ordinary swapped storages, for a session with another budget.
  void release_all();

 private:
  bool is_too_large(Bytes size) const;
  void mark(Storage& storage);

  CpuContext& context_;
};

}  // namespace ebbtide
