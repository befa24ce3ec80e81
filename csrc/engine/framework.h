#pragma once

#include "engine/operation.h"
#include "engine/program.h"
#include "engine/stats.h"

namespace ebbtide {

// What the engine asks of the framework, under its lock.
class Framework {
 public:
  // Null if the storage only borrows the memory.
  virtual std::unique_ptr<Owner> own(void* handle) = 0;
  // Whether it tells the back end before native code outside an operator takes an address. If not,
  // the back end must notice that code's writes.
  virtual bool reports_addresses() const { return true; }
  // For an operand with a tensor. It is not `known` unless that fills the storage.
  virtual TensorForm form_of(const Operand& /*operand*/, bool /*is_result*/) { return {}; }
  // The large storages that are not managed.
  virtual BytesByReason left_alone() = 0;
  // Those that it leaves alone as kForeignMemory.
  virtual std::vector<os::Span> foreign_storages() { return {}; }
  // Frees memory that was taken over, and that the engine kept beyond its storage's death.
  virtual void give_back(std::byte* /*data*/) {}
  virtual Program& program() {
    static Program without_threads;
    return without_threads;
  }

 protected:
  ~Framework() = default;
};

}  // namespace ebbtide
