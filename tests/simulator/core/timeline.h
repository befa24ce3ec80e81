#pragma once

#include <array>

#include "simulator/core/queues.h"

namespace ebbtide::sim {

// Each device has one of each. An engine does one thing at a time, in the order of enqueueing.
enum class Engine { kCompute, kUpload, kDownload };

// Streams, events and the virtual clock. No stream, a default one included, is implicitly ordered
// with another. Nothing blocks: a wait runs the work that it waits for.
//
// There is one host: what any thread has learnt from a wait or a query orders the work of all.
// Its time is that of the threads that drive the training, so threads named "ebbtide-*" do not
// move it.
class Timeline {
 public:
  Timeline(const Config& config, Counters& counters);

  // Finishes all work, and starts the clock and the schedule's seed afresh.
  void restart();
  // In seconds.
  double now() const { return host_.time - origin_; }
  void advance(double seconds);
  const VectorClock& host_clock() const { return host_.clock; }

  StreamId create_stream(int device = 0);
  int device_of(StreamId stream) const { return streams_.at(static_cast<size_t>(stream)).device; }
  Event record(StreamId stream) { return tail(stream); }
  void wait(StreamId stream, const Event& event);
  // A true answer orders the host after the work, as a wait does.
  bool query(const Event& event);
  void synchronize(const Event& event);
  void synchronize(StreamId stream) { synchronize(record(stream)); }
  void synchronize_device(int device);
  // Holds the host up until the stream is idle, but tells it nothing.
  void block_behind(StreamId stream) { block_host_until(tail(stream).time); }

  // Takes the stream's next tick and its time on the engine. Call `submit` next.
  const VectorClock& book(StreamId stream, Engine engine, double seconds);
  void submit(StreamId stream, std::function<void()> body);
  // Runs what the stream's next kernel is ordered after, without the host learning of it. The
  // caller may then do that kernel's work itself, outside the lock, and launch it with no body.
  void catch_up(StreamId stream) { queues_.run(tail(stream).clock); }
  // Calls `action` as soon as everything in `clock` has run, which may be now.
  void after(const VectorClock& clock, std::function<void()> action);

 private:
  struct Stream {
    int device;
    Event last;
  };

  Event& tail(StreamId stream);
  void block_host_until(double time);

  const Config& config_;
  Counters& counters_;
  Queues queues_;
  std::mt19937_64 random_;
  Event host_;
  std::vector<Stream> streams_;
  std::array<std::array<double, 3>, kMostDevices> engine_free_at_{};
  double origin_ = 0;
};

}  // namespace ebbtide::sim
