#pragma once

#include "engine/recompute/wanted.h"

namespace ebbtide {

class Engine;

// The large arguments of an operator that is about to be deferred, or to run in blocks. While this
// lives, none of its leaves is dropped, changed or discarded.
class RowInputs {
 public:
  // With neither, the framework must read or copy the argument itself.
  struct Source {
    std::shared_ptr<const RowNode> chain{};  // that computes a deferred one
    const Version* leaf = nullptr;
  };

  explicit RowInputs(Engine& engine) : engine_(engine) {}
  RowInputs(const RowInputs&) = delete;
  RowInputs& operator=(const RowInputs&) = delete;
  // Takes the engine's lock.
  ~RowInputs();

  // One for each operand, in order.
  const Source& source(std::size_t operand) const { return sources_[operand]; }

  // The rest need the engine's lock.
  void add_other() { sources_.emplace_back(); }
  void add_leaf(Storage& storage);
  void add_deferred(const Storage& storage);
  Versions leaves() const { return leaves_.versions(); }

 private:
  void hold(const std::shared_ptr<Version>& leaf);

  Engine& engine_;
  std::vector<Source> sources_;
  Wanted leaves_;
};

}  // namespace ebbtide
