#pragma once

#include <deque>
#include <random>

#include "simulator/core/vector_clock.h"

namespace ebbtide::sim {

// The streams' work. Each piece first runs, which moves its bytes, and is then retired, which lets
// a query see that. Neither happens before it has to everything that the piece is ordered after.
class Queues {
 public:
  // `clock` holds the work's own tick, which is the stream's next.
  void push(StreamId stream, const VectorClock& clock, std::function<void()> body);

  void run(const VectorClock& until);
  void retire(const VectorClock& until);
  void retire_some(std::mt19937_64& random);
  bool is_retired(const VectorClock& clock) const { return retired_.covers(clock); }

  // Calls `action` as soon as everything in `clock` has run, which may be now.
  void after(const VectorClock& clock, std::function<void()> action);

 private:
  struct Work {
    VectorClock clock;
    std::function<void()> body;
    std::vector<std::function<void()>> afterwards;
  };

  std::deque<Work>& queue(StreamId stream) { return queues_[static_cast<size_t>(stream)]; }
  Work& work(StreamId stream, Tick tick) { return queue(stream)[tick - retired_[stream] - 1]; }
  void run(StreamId stream, Tick until);

  std::deque<std::deque<Work>> queues_;
  VectorClock ran_;
  VectorClock retired_;
};

}  // namespace ebbtide::sim
