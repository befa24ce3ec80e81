#pragma once

#include <vector>

#include "trace/trace.h"

namespace ebbtide {

// Resident bytes at each operator, with changes and queries over a range in logarithmic time.
// Ranges are half-open.
class Profile {
 public:
  explicit Profile(const std::vector<Bytes>& values);

  void add(OpIndex from, OpIndex to, Bytes amount) { add(root(), from, to, amount); }
  Bytes max(OpIndex from, OpIndex to) const { return max(root(), from, to); }
  // The last operator in the range with more than `bound`, or from - 1.
  OpIndex last_above(OpIndex from, OpIndex to, Bytes bound) const {
    return last_above(root(), from, to, bound);
  }
  // The first operator from `from` on with more than `bound`, or kAfterStep.
  OpIndex first_above(OpIndex from, Bytes bound) const { return first_above(root(), from, bound); }

 private:
  struct Node {
    int index;
    OpIndex from;
    OpIndex to;

    Node left() const { return {2 * index, from, (from + to) / 2}; }
    Node right() const { return {2 * index + 1, (from + to) / 2, to}; }
  };

  Node root() const { return {1, 0, leaves_}; }
  void add(Node node, OpIndex from, OpIndex to, Bytes amount);
  Bytes max(Node node, OpIndex from, OpIndex to) const;
  OpIndex last_above(Node node, OpIndex from, OpIndex to, Bytes bound) const;
  OpIndex first_above(Node node, OpIndex from, Bytes bound) const;

  int leaves_;
  std::vector<Bytes> max_;    // of the subtree, without what its ancestors add
  std::vector<Bytes> added_;  // to the whole subtree
};

}  // namespace ebbtide
