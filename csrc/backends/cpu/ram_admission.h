#pragma once

#include "backends/cpu/watchdog.h"

namespace ebbtide {

// Finds room in RAM for an operator, or refuses it. Beside the storages that the Evictor moves, it
// sees to what else has a say: operators' scratch, libraries' code and buffers, a disk that fails,
// and storages with external views. The engine's lock covers it, and all of it may release that.
class RamAdmission {
 public:
  // How long a pause waits for other threads: as a rule, and when an operator would be refused.
  static constexpr Seconds kBriefPatience = 0.02;
  static constexpr Seconds kLastPatience = 5;

  RamAdmission(CpuContext& context, Watchdog& watchdog)
      : context_(context), engine_(context.engine), watchdog_(watchdog) {}

  // As Backend::reserve_and_load.
  void reserve_and_load(Operation& operation, Bytes extra);
  // Like Engine::make_room, but by every means that RAM has. The last is a budget's growth.
  bool find_room(Operation& operation, Bytes extra);
  bool find_room_within_budget(Operation& operation, Bytes extra);
  // For memory that is not an operator's, and comes faster than the watchdog can evict.
  void make_room_for_library(Bytes size);
  // Evicts the storages with external views that the Evictor has passed over. Returns whether any
  // left.
  bool evict_in_pause(const Operation& operation, Seconds patience);
  // After the operator: learns what scratch it took.
  void end_scratch(const Operation& operation);

  // Why a write failed that the session did without, once.
  std::string take_disk_failure() { return std::exchange(disk_failure_, {}); }

 private:
  RamBudget& budget() const { return context_.budget(); }

  bool find_room_once(Operation& operation, Bytes extra);
  void check_addresses(const Operation& operation, Bytes size);
  Scratch expect_scratch(Operation& operation);
  Bytes spare_room(Bytes wanted, Bytes extra);
  void expect_buffers(const Operation& operation, Bytes extra);
  void load_in_pause(Operation& operation, Bytes extra);
  void refuse(Operation& operation);

  CpuContext& context_;
  Engine& engine_;
  Watchdog& watchdog_;
  std::string disk_failure_;
};

}  // namespace ebbtide
