#include "simulator/core/timeline.h"

#include <pthread.h>

#include <utility>

namespace ebbtide::sim {
namespace {

bool on_background_thread() {
  thread_local const bool named = [] {
    std::array<char, 16> name{};
    pthread_getname_np(pthread_self(), name.data(), name.size());
    return std::string_view(name.data()).starts_with("ebbtide-");
  }();
  return named;
}

void join(Event& event, const Event& other) {
  event.clock.join(other.clock);
  event.time = std::max(event.time, other.time);
}

}  // namespace

Timeline::Timeline(const Config& config, Counters& counters)
    : config_(config), counters_(counters), random_(config.seed) {
  for (int device = 0; device < kMostDevices; ++device) create_stream(device);
}

void Timeline::restart() {
  for (int device = 0; device < kMostDevices; ++device) synchronize_device(device);
  random_.seed(config_.seed);
  origin_ = host_.time;
}

void Timeline::advance(double seconds) {
  if (!on_background_thread()) host_.time += seconds;
}

StreamId Timeline::create_stream(int device) {
  streams_.push_back({device, {}});
  return static_cast<StreamId>(streams_.size() - 1);
}

// Whatever goes into a stream comes after all that the host has seen.
Event& Timeline::tail(StreamId stream) {
  Event& last = streams_.at(static_cast<size_t>(stream)).last;
  join(last, host_);
  return last;
}

void Timeline::wait(StreamId stream, const Event& event) { join(tail(stream), event); }

bool Timeline::query(const Event& event) {
  advance(config_.speeds.query_cost);
  if (config_.schedule == Schedule::kRandom) queues_.retire_some(random_);
  if (config_.schedule == Schedule::kTimed) {
    if (event.time > host_.time) return false;
    queues_.retire(event.clock);
  }
  if (!queues_.is_retired(event.clock)) return false;
  host_.clock.join(event.clock);
  return true;
}

void Timeline::synchronize(const Event& event) {
  queues_.retire(event.clock);
  host_.clock.join(event.clock);
  block_host_until(event.time);
}

void Timeline::synchronize_device(int device) {
  Event all = host_;
  for (const Stream& stream : streams_) {
    if (stream.device == device) join(all, stream.last);
  }
  synchronize(all);
}

void Timeline::block_host_until(double time) {
  if (on_background_thread()) return;
  ++counters_.host_waits;
  host_.time = std::max(host_.time, time);
}

const VectorClock& Timeline::book(StreamId stream, Engine engine, double seconds) {
  advance(config_.speeds.launch_cost);
  Event& last = tail(stream);
  last.clock.raise(stream, last.clock[stream] + 1);
  double& free_at = engine_free_at_[device_of(stream)][static_cast<size_t>(engine)];
  last.time = free_at = std::max(last.time, free_at) + seconds;
  return last.clock;
}

void Timeline::submit(StreamId stream, std::function<void()> body) {
  const VectorClock& clock = streams_[static_cast<size_t>(stream)].last.clock;
  queues_.push(stream, clock, std::move(body));
  if (config_.schedule == Schedule::kEager) queues_.retire(clock);
  if (config_.schedule == Schedule::kRandom) queues_.retire_some(random_);
}

void Timeline::after(const VectorClock& clock, std::function<void()> action) {
  queues_.after(clock, std::move(action));
}

}  // namespace ebbtide::sim
