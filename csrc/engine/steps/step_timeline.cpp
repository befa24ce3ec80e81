#include "engine/steps/step_timeline.h"

#include <utility>

namespace ebbtide {

void StepTimeline::open(std::vector<StorageId> away, std::size_t most) {
  step_ = {.time = {clock(), clock()}, .away = std::move(away)};
  most_ = most;
  ended_ = 0;
}

StepTimeline::Step StepTimeline::close() {
  step_.time.end = clock();
  most_ = 0;
  return std::exchange(step_, {});
}

OpIndex StepTimeline::begin_operator() {
  const Seconds time = clock();
  step_.operators.push_back({.time = {time, time}});
  return static_cast<OpIndex>(step_.operators.size()) - 1;
}

void StepTimeline::end_operator(Bytes allocated, Bytes reserved) {
  Operator& last = step_.operators.back();
  last.time.end = clock();
  last.allocated = allocated;
  last.reserved = reserved;
  ended_ = static_cast<OpIndex>(step_.operators.size());
}

// Its callers are in the middle of a change of state.
template <typename Item>
void StepTimeline::append(std::vector<Item>& items, const Item& item) noexcept try {
  if (items.size() < most_) return items.push_back(item);
  step_.overflowed = true;
} catch (const std::bad_alloc&) {
  step_.overflowed = true;
}

void StepTimeline::describe(const Storage& storage) noexcept {
  if (storage.form.known()) append(step_.forms, {storage.id(), storage.form});
}

void StepTimeline::add(const Entry& entry) noexcept { append(step_.entries, entry); }

void StepTimeline::add(Activity activity, Seconds start) noexcept {
  if (const Seconds end = clock(); end > start) {
    add({.activity = activity, .asked = start, .time = {start, end}});
  }
}

void StepTimeline::intend(StorageId storage, bool drop, bool to_disk, OpIndex lasts) noexcept {
  append(step_.intents,
         {storage, drop, to_disk, ended_, lasts == kAfterStep ? lasts : ended_ + lasts});
}

}  // namespace ebbtide
