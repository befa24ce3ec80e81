#pragma once

#include "engine/recompute/recipes.h"

namespace ebbtide {

class Engine;

// Brings a chain's leaves to it. Those that fit beside its result are pinned, and the others are
// *streamed*: read a block at a time, from whichever tier they are in.
//
// Not thread-safe: the engine's lock covers it. What takes an operation may release that.
class LeafLoader {
 public:
  struct Layout {
    std::vector<Storage*> resident{};
    bool complete = true;                    // those are all the leaves
    std::shared_ptr<Version> overwritten{};  // by the result
    Bytes extra = 0;                         // that the chain allocates
  };

  explicit LeafLoader(Engine& engine) : engine_(engine) {}

  // `own_holds` is how often the caller has made each leaf wanted.
  Layout lay_out(const Recipe& recipe, int own_holds) const;
  // Begins an operator of the trace, whose arguments are the resident leaves.
  void begin(Operation& operation, const Layout& layout);
  // Every leaf must be present.
  void load(Operation& operation, const Layout& layout);
  // For a chain that runs now, in place of its last operator: what Engine::use is to that operator.
  void use(Operation& operation, Versions leaves, const RowChain& chain);

  // While the chain runs. Null if the leaf is streamed.
  std::byte* address_of(const Operation& operation, const Version& leaf);
  void read(const Version& leaf, Bytes offset, os::Span to);

 private:
  Layout lay_out(Versions leaves, const RowChain& chain,
                 std::shared_ptr<Version> overwritten) const;

  Engine& engine_;
};

}  // namespace ebbtide
