#include "runtime/journal.h"

#include <utility>

namespace ebbtide {

void Journal::open(std::vector<StorageId> away, std::size_t most) {
  step_ = {.time = {clock(), clock()}, .away = std::move(away)};
  most_ = most;
  ended_ = 0;
}

Journal::Step Journal::close() {
  step_.time.end = clock();
  most_ = 0;
  return std::exchange(step_, {});
}

OpIndex Journal::begin_operator() {
  const Seconds time = clock();
  step_.operators.push_back({.time = {time, time}});
  return static_cast<OpIndex>(step_.operators.size()) - 1;
}

void Journal::end_operator(Bytes allocated, Bytes reserved) {
  Operator& last = step_.operators.back();
  last.time.end = clock();
  last.allocated = allocated;
  last.reserved = reserved;
  ended_ = static_cast<OpIndex>(step_.operators.size());
}

// Its callers are in the middle of a change of state.
template <typename Item>
void Journal::append(std::vector<Item>& items, const Item& item) noexcept try {
  if (items.size() < most_) return items.push_back(item);
  step_.overflowed = true;
} catch (const std::bad_alloc&) {
  step_.overflowed = true;
}

void Journal::add(const Entry& entry) noexcept { append(step_.entries, entry); }

void Journal::add(Activity activity, Seconds start) noexcept {
  if (const Seconds end = clock(); end > start) {
    add({.activity = activity, .asked = start, .time = {start, end}});
  }
}

void Journal::intend(StorageId storage, bool drop, bool far, OpIndex lasts) noexcept {
  append(step_.intents, {storage, drop, far, ended_, lasts == kAfterStep ? lasts : ended_ + lasts});
}

}  // namespace ebbtide
