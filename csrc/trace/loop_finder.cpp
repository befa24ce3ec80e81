#include "trace/loop_finder.h"

#include <utility>

namespace ebbtide {
namespace {

// More than the masks and position tables that a model's layers share.
constexpr int kManyWeights = 8;
// A training step may call a frozen model three times, and any code may read one tensor as often.
constexpr int kManyRepeats = 3;
constexpr std::int64_t kShortestPass = 3;

}  // namespace

bool LoopFinder::add(const Call& call, const StorageFacts& storage, bool writes) {
  Uses& uses = uses_[storage.id];
  if (uses.last == call.time) return false;
  const Uses earlier = std::exchange(uses, {call.time, uses.last, call.kind});
  const bool repeats = earlier.last > 0 && earlier.kind == call.kind && !writes;
  const bool at_anchor = repeats && storage.id == anchor_;
  if (at_anchor) anchor_read_ = call.time;

  const Pass from_here{.first = storage.id, .since = earlier.last, .start = call.time};
  if (!pass_) {
    if (repeats) pass_ = from_here;
  } else if (repeats && storage.id == pass_->first) {
    return begin_next_pass(call) || storage.id == anchor_;
  } else if (storage.born >= pass_->since) {
    // The loop has made it.
  } else if (earlier.last < pass_->since) {
    repeats ? void(pass_ = from_here) : void(++pass_->strangers);
  } else if (earlier.last >= pass_->start) {
    if (repeats && ++pass_->inner >= kManyWeights) pass_ = from_here;
  } else if (repeats && earlier.before < pass_->since) {
    pass_->inner = 0;
    const bool sure = ++pass_->weights >= kManyWeights && 4 * pass_->strangers < pass_->weights &&
                      (!call.in_training || pass_->repeats >= kManyRepeats);
    if (sure && try_anchor(call, storage.id)) return true;
  }
  return at_anchor;
}

// A model with few weights shows its loop only by a whole second pass.
bool LoopFinder::begin_next_pass(const Call& call) {
  const Pass ended = *pass_;
  const bool is_shared = ended.is_shared || 2 * ended.strangers >= ended.weights;
  if (is_shared && anchor_ == ended.first) {
    anchor_ = StorageId::kNone;
    anchor_read_ = 0;
  }
  const bool sure = !call.in_training && !is_shared &&
                    (ended.weights > 1 || ended.repeats >= kManyRepeats) &&
                    call.time - ended.start >= kShortestPass;
  pass_ = {.first = ended.first,
           .since = ended.start,
           .start = call.time,
           .repeats = ended.repeats + 1,
           .is_shared = is_shared};
  return sure && try_anchor(call, ended.first);
}

// A loop has one anchor.
bool LoopFinder::try_anchor(const Call& call, StorageId storage) {
  if (anchor_read_ >= pass_->since) return false;
  anchor_ = storage;
  anchor_read_ = call.time;
  return true;
}

void LoopFinder::forget(StorageId storage) {
  uses_.erase(storage);
  if (pass_ && pass_->first == storage) pass_.reset();
  if (anchor_ == storage) anchor_read_ = 0;
}

}  // namespace ebbtide
