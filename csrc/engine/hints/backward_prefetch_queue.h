#pragma once

#include <deque>
#include <map>
#include <optional>
#include <unordered_map>

#include "engine/hints/swap_hint.h"

namespace ebbtide {

// Which hinted swaps a backward pass needs next. Autograd runs its nodes from the highest number
// down, so this needs no trace and no wiring. It moves nothing.
class BackwardPrefetchQueue {
 public:
  struct Item {
    HintId hint;
    RegionId region;
    Bytes size = 0;
    NodeNumber first = 0;  // it is needed while the nodes in [first, last] run
    NodeNumber last = 0;
    bool punctual = false;  // it is not called for before its region's turn
  };
  struct Change {
    std::vector<HintId> called{};
    std::vector<HintId> passed{};     // were called
    std::vector<HintId> cancelled{};  // were called, but not reached
  };

  void add(const Item& item);
  void remove(HintId hint);
  // Makes an item needed from node `last` on.
  void stretch(HintId hint, NodeNumber first, NodeNumber last);
  // Likewise for the items in [first, last], which are then not called for any sooner.
  void call_at(NodeNumber first, NodeNumber last, NodeNumber when);

  bool is_punctual(HintId hint) const { return items_.at({last_of_.at(hint), hint}).punctual; }

  // A pass has reached `node`. It looks ahead by up to `window` bytes, and into one more region.
  Change reach(NodeNumber node, Bytes window);
  // No pass is running.
  Change restart();

 private:
  // In the order of need. Within a node or a replay, the oldest comes first.
  struct Key {
    NodeNumber last;
    HintId hint;

    bool operator<(const Key& other) const {
      return std::pair(other.last, hint) < std::pair(last, other.hint);
    }
  };

  void call(const Item& item, Change& change);

  std::map<Key, Item> items_;
  std::unordered_map<HintId, NodeNumber> last_of_;
  std::optional<NodeNumber> node_;
  std::optional<Key> looked_to_;
  std::optional<RegionId> region_;  // whose turn it is
  std::deque<Item> ahead_;          // called, but not needed yet
  Bytes ahead_bytes_ = 0;
  std::multimap<NodeNumber, HintId, std::greater<>> called_;  // by `first`
};

}  // namespace ebbtide
