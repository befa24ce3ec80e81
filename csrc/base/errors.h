// The failures that users handle. Each leaves every storage valid.
#pragma once

#include <stdexcept>
#include <string>

#include "base/units.h"

namespace ebbtide {

class BudgetError : public std::runtime_error {
 public:
  BudgetError(const std::string& message, Bytes needed)
      : std::runtime_error(message), needed_(needed) {}

  // A budget that gets past the operator that was refused.
  Bytes needed() const { return needed_; }

 private:
  Bytes needed_;
};

class SpillError : public std::runtime_error {
 public:
  SpillError(const std::string& message, int code) : std::runtime_error(message), code_(code) {}

  int code() const { return code_; }  // an errno value

 private:
  int code_;
};

// A tier could not give memory. The engine makes room and tries again, or reports a BudgetError.
class NoRoom : public std::runtime_error {
 public:
  NoRoom(const std::string& message, Bytes requested, const void* device = nullptr)
      : std::runtime_error(message), requested_(requested), device_(device) {}

  Bytes requested() const { return requested_; }  // 0 if it is not known
  // Whether another device's allocator ran out, so that evicting on this one is no help.
  bool is_foreign_to(const void* device) const { return device_ != nullptr && device_ != device; }

 private:
  Bytes requested_;
  const void* device_;
};

// The user has pressed Ctrl-C while the engine was waiting.
class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("ebbtide: interrupted") {}
};

// For `check_invariants`. `rule` says what should hold.
inline void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(std::string("ebbtide: broken invariant: ") + rule);
}

// For a plan or a trace that comes from outside and cannot be used.
class PlanError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace ebbtide
