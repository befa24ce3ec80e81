#pragma once

#include "engine/engine.h"

namespace ebbtide {

// One operator's use of an engine. However the scope ends, its storages are unpinned.
//
// An operator with tensors on several devices has a scope on each, opened in the order of the
// devices' indices, with the CPU last. So no two threads each hold pins that the other waits for.
class OpScope {
 public:
  OpScope(Engine& engine, const OperatorInfo& info) : engine_(engine), operation_(info) {}
  OpScope(const OpScope&) = delete;
  OpScope& operator=(const OpScope&) = delete;
  ~OpScope() {
    try {
      end();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // A scope is left open only by another error, which is on its way.
    }
  }

  Engine& engine() const { return engine_; }
  Operation& operation() { return operation_; }

  void use(std::span<const Operand> operands) { engine_.use(operation_, operands); }
  // Throws if the operator was refused after all.
  void end(std::span<const Operand> results = {}, Recording* recording = nullptr) {
    if (operation_.begun && !std::exchange(ended_, true)) {
      engine_.with_lock([&] { engine_.end(operation_, results, recording); });
    }
  }

 private:
  Engine& engine_;
  Operation operation_;
  bool ended_ = false;
};

}  // namespace ebbtide
