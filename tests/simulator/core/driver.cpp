#include "simulator/core/driver.h"

#include <pthread.h>

#include <bit>
#include <cstring>
#include <utility>

namespace ebbtide::sim {
namespace {

bool on_background_thread() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return std::string_view(name.data()).starts_with("ebbtide-");
}

void join(Event& event, const Event& other) {
  event.clock.join(other.clock);
  event.time = std::max(event.time, other.time);
}

}  // namespace

void Driver::configure(const Config& config) {
  if (!std::has_single_bit(config.scale) || config.scale > 1024) {
    throw std::invalid_argument("scale is " + std::to_string(config.scale) +
                                "; use a power of two up to 1024");
  }
  synchronize(record_all());
  config_ = config;
  random_.seed(config.seed);
  origin_ = host_.time;
  const uint64_t pinned = counters_.pinned_bytes;
  counters_ = {};
  counters_.pinned_bytes = counters_.peak_pinned_bytes = pinned;
  taken_bytes_ = 0;
  pinning_limit_ = std::numeric_limits<size_t>::max();
}

void Driver::advance(double seconds) {
  if (!on_background_thread()) host_.time += seconds;
}

StreamId Driver::create_stream() {
  tails_.emplace_back();
  return static_cast<StreamId>(tails_.size() - 1);
}

// Whatever goes into a stream comes after all that the host has seen.
Event& Driver::tail(StreamId stream) {
  Event& last = tails_.at(static_cast<size_t>(stream));
  join(last, host_);
  return last;
}

Event Driver::record_all() {
  Event all = host_;
  for (const Event& last : tails_) join(all, last);
  return all;
}

void Driver::wait(StreamId stream, const Event& event) { join(tail(stream), event); }

bool Driver::query(const Event& event) {
  if (config_.schedule == Schedule::kRandom) queues_.retire_some(random_);
  if (config_.schedule == Schedule::kTimed) {
    if (event.time > host_.time) return false;
    queues_.retire(event.clock);
  }
  if (!queues_.is_retired(event.clock)) return false;
  host_.clock.join(event.clock);
  return true;
}

void Driver::synchronize(const Event& event) {
  queues_.retire(event.clock);
  host_.clock.join(event.clock);
  block_host_until(event.time);
}

void Driver::block_host_until(double time) {
  if (on_background_thread()) return;
  ++counters_.host_waits;
  host_.time = std::max(host_.time, time);
}

void Driver::launch(StreamId stream, Kernel kernel) {
  ++counters_.kernels;
  enqueue(stream, Engine::kCompute, std::move(kernel));
}

void Driver::enqueue(StreamId stream, Engine engine, Kernel kernel) {
  advance(config_.speeds.launch_cost);
  Event& last = tail(stream);
  last.clock.raise(stream, last.clock[stream] + 1);
  // Each engine takes its work in the order of enqueueing.
  double& free_at = engine_free_at_[static_cast<size_t>(engine)];
  last.time = free_at = std::max(last.time, free_at) + kernel.seconds;

  bool runs = !config_.hollow;
  const RaceChecker::Actor actor{kernel.name, stream, last.clock};
  const auto declare = [&](Span span, Access access) {
    if (span.size == 0 || space_of(span) != Space::kUnknown) {
      return checker_.access(actor, span, access);
    }
    checker_.report(actor, access == Access::kRead ? "reads" : "writes", span,
                    "an unknown address: neither device nor pinned memory");
    runs = false;
  };
  for (const Span span : kernel.reads) declare(span, Access::kRead);
  for (const Span span : kernel.writes) declare(span, Access::kWrite);

  queues_.push(stream, last.clock, runs ? std::move(kernel.body) : nullptr);
  if (config_.schedule == Schedule::kEager) queues_.retire(last.clock);
  if (config_.schedule == Schedule::kRandom) queues_.retire_some(random_);
}

void Driver::copy(StreamId stream, Direction direction, void* to, const void* from, size_t size,
                  Blocking blocking) {
  if (size == 0) return;
  const Speeds& speeds = config_.speeds;
  const Span source{from, size};
  const Span target{to, size};
  Kernel kernel{.reads = {source},
                .writes = {target},
                .seconds = speeds.link_latency + static_cast<double>(size) / speeds.link_bandwidth,
                .body = [=] { std::memmove(to, from, size); }};
  Engine engine = Engine::kCompute;
  Traffic* traffic = &counters_.device_to_device;
  bool waits = blocking == Blocking::kYes;

  if (direction == Direction::kHostToDevice) {
    kernel.name = "a copy to the device";
    engine = Engine::kUpload;
    traffic = &counters_.host_to_device;
    if (space_of({from, 1}) == Space::kUnknown) {
      // Pageable memory is staged. That may hold the host up, but tells it nothing.
      kernel.reads.clear();
      if (!waits) block_host_until(tail(stream).time);
      if (!waits && !config_.hollow) {
        kernel.body = [to, staged = std::string(static_cast<const char*>(from), size)] {
          std::memcpy(to, staged.data(), staged.size());
        };
      }
    }
  } else if (direction == Direction::kDeviceToHost) {
    kernel.name = "a copy to the host";
    engine = Engine::kDownload;
    traffic = &counters_.device_to_host;
    if (space_of({to, 1}) == Space::kUnknown) {
      kernel.writes.clear();
      waits = true;
    }
  } else {
    kernel.name = "a copy within the device";
    kernel.seconds = speeds.kernel_seconds(0, 2 * static_cast<double>(size));
  }
  check_label(stream, kernel.name, source, direction != Direction::kHostToDevice);
  check_label(stream, kernel.name, target, direction != Direction::kDeviceToHost);

  ++traffic->copies;
  traffic->bytes += size;
  enqueue(stream, engine, std::move(kernel));
  if (waits) synchronize(record(stream));
}

// CUDA calls a copy undefined if its direction does not match its pointers.
void Driver::check_label(StreamId stream, std::string_view name, Span span, bool on_device) {
  if (space_of(span) != (on_device ? Space::kPinned : Space::kDevice)) return;
  checker_.report({name, stream, host_.clock}, "takes", span,
                  on_device ? "which are pinned, for device memory"
                            : "which are on the device, for host memory");
}

void Driver::host_access(Span span, Access access) {
  const RaceChecker::Actor host{"the host", std::nullopt, host_.clock};
  const Space space = space_of({span.data, 1});
  if (space == Space::kPinned) checker_.access(host, span, access);
  if (space == Space::kDevice) checker_.report(host, "touches", span, "which are on the device");
}

std::byte* Driver::malloc(Space space, size_t size) {
  const bool fits = space == Space::kDevice ? size <= memory_info().free
                                            : counters_.pinned_bytes + size <= pinning_limit_;
  std::byte* data = fits ? addresses_.map(space, size) : nullptr;
  if (data == nullptr) return nullptr;
  if (!config_.hollow) std::memset(data, kPoison, size);
  if (space == Space::kDevice) {
    ++counters_.device_mallocs;
    device_bytes_ += size;
  } else {
    ++counters_.pinned_mallocs;
    counters_.pinned_bytes += size;
    counters_.peak_pinned_bytes = std::max(counters_.peak_pinned_bytes, counters_.pinned_bytes);
  }
  return data;
}

void Driver::free(Space space, std::byte* data, size_t size) {
  checker_.forget({data, size});
  addresses_.unmap(data);
  if (space == Space::kDevice) {
    ++counters_.device_frees;
    device_bytes_ -= size;
  } else {
    counters_.pinned_bytes -= size;
  }
}

MemoryInfo Driver::memory_info() const {
  const size_t used = std::min(device_bytes_ + taken_bytes_, config_.capacity);
  return {config_.capacity - used, config_.capacity};
}

// The poison follows the block's last use, not the stream's last work: whoever is rightly ordered
// after that use must not be hit by it.
void Driver::retire_block(std::optional<StreamId> owner, const VectorClock& after, Span span) {
  const VectorClock uses =
      checker_.free({owner ? "the allocator" : "the host", owner, after}, span);
  if (config_.hollow) return;
  queues_.after(uses, [span] { std::memset(const_cast<void*>(span.data), kPoison, span.size); });
}

size_t Driver::take_memory(size_t bytes) {
  const size_t taken = std::min(bytes, memory_info().free);
  taken_bytes_ += taken;
  return taken;
}

}  // namespace ebbtide::sim
