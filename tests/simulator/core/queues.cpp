#include "simulator/core/queues.h"

#include <memory>
#include <utility>

namespace ebbtide::sim {

void Queues::push(StreamId stream, const VectorClock& clock, std::function<void()> body) {
  queues_.resize(std::max(queues_.size(), static_cast<size_t>(stream) + 1));
  queue(stream).push_back({clock, std::move(body), {}});
}

void Queues::run(const VectorClock& until) {
  until.for_each([&](StreamId stream, Tick tick) { run(stream, tick); });
}

void Queues::run(StreamId stream, Tick until) {
  while (ran_[stream] < until) {
    const Tick tick = ran_[stream] + 1;
    Work& next = work(stream, tick);
    next.clock.for_each([&](StreamId other, Tick needed) {
      if (other != stream) run(other, needed);
    });
    ran_.raise(stream, tick);
    if (const auto body = std::exchange(next.body, nullptr)) body();
    for (const auto& action : std::exchange(next.afterwards, {})) action();
  }
}

void Queues::retire(const VectorClock& until) {
  run(until);
  until.for_each([&](StreamId stream, Tick tick) {
    for (Tick done = retired_[stream]; done < tick; ++done) queue(stream).pop_front();
    retired_.raise(stream, tick);
  });
}

void Queues::retire_some(std::mt19937_64& random) {
  for (const std::deque<Work>& pending : queues_) {
    if (pending.empty() || random() % 8 != 0) continue;
    const VectorClock until = pending[random() % pending.size()].clock;
    retire(until);
  }
}

void Queues::after(const VectorClock& clock, std::function<void()> action) {
  if (ran_.covers(clock)) return action();
  const auto left = std::make_shared<int>(0);
  clock.for_each([&](StreamId stream, Tick tick) {
    if (ran_[stream] >= tick) return;
    ++*left;
    work(stream, tick).afterwards.emplace_back([left, action] {
      if (--*left == 0) action();
    });
  });
}

}  // namespace ebbtide::sim
