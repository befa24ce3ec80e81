#include "engine/hints/backward_prefetch_queue.h"

namespace ebbtide {

void BackwardPrefetchQueue::add(const Item& item) {
  items_.emplace(Key{item.last, item.hint}, item);
  last_of_[item.hint] = item.last;
}

void BackwardPrefetchQueue::remove(HintId hint) {
  if (const auto last = last_of_.extract(hint)) items_.erase({last.mapped(), hint});
}

void BackwardPrefetchQueue::stretch(HintId hint, NodeNumber first, NodeNumber last) {
  const auto known = last_of_.find(hint);
  if (known == last_of_.end()) return;
  Item item = items_.extract({known->second, hint}).mapped();
  item.first = std::min(item.first, first);
  item.last = std::max(item.last, last);
  add(item);
}

void BackwardPrefetchQueue::call_at(NodeNumber first, NodeNumber last, NodeNumber when) {
  std::vector<HintId> hints;
  for (auto next = items_.lower_bound({last, HintId::kNone});
       next != items_.end() && next->first.last >= first; ++next) {
    if (!std::exchange(next->second.punctual, true)) hints.push_back(next->first.hint);
  }
  for (const HintId hint : hints) stretch(hint, last, when);
}

BackwardPrefetchQueue::Change BackwardPrefetchQueue::reach(NodeNumber node, Bytes window) {
  if (node == node_) return {};
  Change change = node_ && node > *node_ ? restart() : Change();
  node_ = node;
  for (; !ahead_.empty() && ahead_.front().last >= node; ahead_.pop_front()) {
    region_ = ahead_.front().region;
    ahead_bytes_ -= ahead_.front().size;
  }
  for (; !called_.empty() && called_.begin()->first > node; called_.erase(called_.begin())) {
    change.passed.push_back(called_.begin()->second);
  }

  auto next =
      looked_to_ ? items_.upper_bound(*looked_to_) : items_.lower_bound({node, HintId::kNone});
  if (!looked_to_) looked_to_ = {node, HintId::kNone};
  for (; next != items_.end(); looked_to_ = next++->first) {
    const Item& item = next->second;
    if (item.last >= node) {
      region_ = item.region;
      if (item.first <= node) call(item, change);
      continue;
    }
    const auto other = [&](const Item& one) { return one.region != region_; };
    const bool too_far =
        !ahead_.empty() && other(ahead_.back()) && ahead_.back().region != item.region;
    if (ahead_bytes_ >= window || too_far || (item.punctual && other(item))) break;
    ahead_.push_back(item);
    ahead_bytes_ += item.size;
    call(item, change);
  }
  return change;
}

void BackwardPrefetchQueue::call(const Item& item, Change& change) {
  called_.emplace(item.first, item.hint);
  change.called.push_back(item.hint);
}

BackwardPrefetchQueue::Change BackwardPrefetchQueue::restart() {
  Change change;
  for (const auto& [first, hint] : std::exchange(called_, {})) change.cancelled.push_back(hint);
  node_.reset();
  looked_to_.reset();
  region_.reset();
  ahead_.clear();
  ahead_bytes_ = 0;
  return change;
}

}  // namespace ebbtide
