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
  NoRoom(const std::string& message, Bytes requested)
      : std::runtime_error(message), requested_(requested) {}

  Bytes requested() const { return requested_; }  // 0 if it is not known

 private:
  Bytes requested_;
};

// The user has pressed Ctrl-C while the engine was waiting.
class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("ebbtide: interrupted") {}
};

// For a plan or a trace that comes from outside and cannot be used.
class PlanError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace ebbtide
