#pragma once

#include "backends/cpu/watchdog.h"

namespace ebbtide {

// Makes room for an operator's arguments that the engine does not manage. Such memory still counts
// once it is touched, and an operator would touch a mapped file faster than the watchdog can evict.
// The engine's lock covers it.
class UnmanagedInputs {
 public:
  UnmanagedInputs(CpuContext& context, Watchdog& watchdog)
      : context_(context), watchdog_(watchdog) {}

  void admit(Operation& operation, const Operand& operand);
  // Whether these are a mapped file, of which the budget cannot hold all.
  bool is_file_near_budget(os::Span bytes);

 private:
  bool try_fault_in(const Operation& operation, const Operand& operand);

  CpuContext& context_;
  Watchdog& watchdog_;
};

}  // namespace ebbtide
