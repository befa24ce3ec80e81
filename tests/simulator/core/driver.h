#pragma once

#include <array>
#include <limits>

#include "simulator/core/address_space.h"
#include "simulator/core/queues.h"
#include "simulator/core/race_checker.h"

namespace ebbtide::sim {

// What lies below the caching allocators: streams, the virtual clock and raw memory. It has no
// lock.
//
// There is one host: what any thread has learnt from a wait or a query orders the work of all.
// Its time is that of the threads that drive the training, so threads named "ebbtide-*" do not
// move it.
class Driver {
 public:
  explicit Driver(const Config& config) { configure(config); }

  void configure(const Config& config);
  const Config& config() const { return config_; }
  const Counters& counters() const { return counters_; }
  RaceChecker& checker() { return checker_; }
  double now() const { return host_.time - origin_; }
  void advance(double seconds);

  StreamId create_stream();
  Event record(StreamId stream) { return tail(stream); }
  Event record_all();
  void wait(StreamId stream, const Event& event);
  bool query(const Event& event);
  void synchronize(const Event& event);
  void catch_up(StreamId stream) { queues_.run(tail(stream).clock); }

  void launch(StreamId stream, Kernel kernel);
  void copy(StreamId stream, Direction direction, void* to, const void* from, size_t size,
            Blocking blocking);
  void host_access(Span span, Access access);

  // Null if there is no room.
  std::byte* malloc(Space space, size_t size);
  // The caller has synchronised the device.
  void free(Space space, std::byte* data, size_t size);
  Space space_of(Span span) const { return addresses_.find(span); }
  MemoryInfo memory_info() const;

  // Ends an allocation whose uses must all be in `after`, and poisons it once they have run.
  void retire_block(std::optional<StreamId> owner, const VectorClock& after, Span span);
  const VectorClock& host_clock() const { return host_.clock; }

  size_t take_memory(size_t bytes);
  void give_back_memory() { taken_bytes_ = 0; }
  void fail_pinning_after(size_t bytes) { pinning_limit_ = bytes; }

 private:
  enum class Engine { kCompute, kUpload, kDownload };

  Event& tail(StreamId stream);
  void enqueue(StreamId stream, Engine engine, Kernel kernel);
  void block_host_until(double time);
  void check_label(StreamId stream, std::string_view name, Span span, bool on_device);

  Config config_;
  Counters counters_;
  AddressSpace addresses_;
  RaceChecker checker_;
  Queues queues_;
  std::mt19937_64 random_;

  Event host_;
  std::vector<Event> tails_{1};
  std::array<double, 3> engine_free_at_{};
  double origin_ = 0;

  size_t device_bytes_ = 0;
  size_t taken_bytes_ = 0;
  size_t pinning_limit_ = std::numeric_limits<size_t>::max();
};

}  // namespace ebbtide::sim
