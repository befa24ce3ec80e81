#include "simulator/core/machine.h"

#include <sys/mman.h>

#include <cstring>
#include <utility>

namespace ebbtide::sim {
namespace {

// Of a large host buffer, which may be a whole model's weights, only some stretches are read.
Tag hash_samples(Span span) {
  constexpr size_t kSamples = 16;
  constexpr size_t kSampleSize = 512;
  Tag tag = span.size;
  for (size_t sample = 0; sample < kSamples; ++sample) {
    const size_t offset = (span.size - kSampleSize) / (kSamples - 1) * sample;
    tag = mix(tag, hash_bytes(span.part(offset, kSampleSize)));
  }
  return tag;
}

}  // namespace

void Machine::configure(const Config& config) {
  config_ = config;
  timeline_.restart();
  const uint64_t pinned = counters_.pinned_bytes;
  counters_ = {};
  counters_.pinned_bytes = counters_.peak_pinned_bytes = pinned;
  memory_.clear_faults();
  copy_fault_ = corruption_ = {};
  quirk = {};
  capturing = false;
  if (!config.hollow) tags_.clear();
}

void Machine::launch(StreamId stream, Kernel kernel) {
  ++counters_.kernels;
  for (const Span span : kernel.reads) check_device(stream, kernel.name, span);
  for (const Span span : kernel.writes) check_device(stream, kernel.name, span);
  enqueue(stream, Engine::kCompute, std::move(kernel));
}

void Machine::enqueue(StreamId stream, Engine engine, Kernel kernel) {
  const RaceChecker::Actor actor{kernel.name, stream,
                                 timeline_.book(stream, engine, kernel.seconds)};
  const auto declare = [&](Span span, Access access) {
    if (span.size == 0 || memory_.find(span).space != Space::kUnknown) {
      return checker_.access(actor, span, access);
    }
    checker_.report(actor, access == Access::kRead ? "reads" : "writes", span,
                    "an unknown address: neither device nor pinned memory");
    kernel.body = nullptr;
  };
  for (const Span span : kernel.reads) declare(span, Access::kRead);
  for (const Span span : kernel.writes) declare(span, Access::kWrite);
  timeline_.submit(stream, std::move(kernel.body));
}

void Machine::fill(StreamId stream, Span span, int value) {
  Kernel kernel{.name = "a fill",
                .writes = {span},
                .seconds = memory_seconds(config_.card, static_cast<double>(span.size))};
  if (holds_bytes(span.size)) {
    tags_.erase(span);
    kernel.body = [=] { std::memset(span.bytes(), value, span.size); };
  } else {
    tags_.set(span, mix(1, value));
  }
  launch(stream, std::move(kernel));
}

void Machine::copy(StreamId stream, Direction direction, void* to, const void* from, size_t size,
                   Blocking blocking) {
  if (size == 0) return;
  if (direction != Direction::kDeviceToDevice && copy_fault_.strikes()) throw CopyFailed();
  const Speeds& speeds = config_.speeds;
  const Span source{from, size};
  const Span target{to, size};
  Kernel kernel{.reads = {source},
                .writes = {target},
                .seconds = speeds.link_latency + static_cast<double>(size) / speeds.link_bandwidth};
  Engine engine = Engine::kCompute;
  Traffic* traffic = &counters_.device_to_device;
  bool waits = blocking == Blocking::kYes;
  const bool staged = direction == Direction::kHostToDevice && space_at(from) == Space::kUnknown;

  if (direction == Direction::kHostToDevice) {
    kernel.name = "a copy to the device";
    engine = Engine::kUpload;
    traffic = &counters_.host_to_device;
  } else if (direction == Direction::kDeviceToHost) {
    kernel.name = "a copy to the host";
    engine = Engine::kDownload;
    traffic = &counters_.device_to_host;
    if (space_at(to) == Space::kUnknown) {
      kernel.writes.clear();
      waits = true;
    }
  } else if (device_at(to) != device_at(from)) {
    kernel.name = "a copy between devices";
    engine = Engine::kDownload;
  } else {
    kernel.name = "a copy within the device";
    kernel.seconds = memory_seconds(config_.card, 2 * static_cast<double>(size));
  }
  check_label(stream, kernel.name, source, direction != Direction::kHostToDevice);
  check_label(stream, kernel.name, target, direction != Direction::kDeviceToHost);

  if (!staged) {
    kernel.body = carry(target, source);
  } else if (holds_bytes(size)) {
    tags_.erase(target);
    kernel.body = [to, bytes = std::string(static_cast<const char*>(from), size)] {
      std::memcpy(to, bytes.data(), bytes.size());
    };
  } else {
    tags_.set(target, hash_samples(source) & ~kUniform);
  }
  if (staged) kernel.reads.clear();
  if (staged && !waits) timeline_.block_behind(stream);

  ++traffic->copies;
  traffic->bytes += size;
  enqueue(stream, engine, std::move(kernel));
  if (waits) timeline_.synchronize(stream);
}

std::function<void()> Machine::carry(Span target, Span source) {
  std::vector<Tags::Run> runs = tags_.runs(source);
  tags_.erase(target);
  if (checker_.block_at(target.data).size > kLargestWithBytes) {
    std::erase_if(runs, [&](const Tags::Run& run) {
      if (run.tagged) tags_.set(target.part(run.offset, run.size), run.tag, run.origin);
      return run.tagged;
    });
  }
  return [target, source, runs = std::move(runs)] {
    for (const Tags::Run& run : runs) {
      const Span part = target.part(run.offset, run.size);
      if (run.tagged) {
        spell_out(mix(run.tag, run.origin), part);
      } else {
        std::memmove(part.bytes(), source.bytes() + run.offset, run.size);
      }
    }
  };
}

// CUDA calls a copy undefined if its direction does not match its pointers.
void Machine::check_label(StreamId stream, std::string_view name, Span span, bool on_device) {
  // Pinned memory is mapped, and so has the same address on the device.
  if (on_device || memory_.find(span).space != Space::kDevice) return;
  checker_.report({name, stream, timeline_.host_clock()}, "takes", span,
                  "which are on the device, for host memory");
}

void Machine::check_device(StreamId stream, std::string_view name, Span span) {
  const Mapping mapping = memory_.find(span);
  if (span.size == 0 || mapping.space != Space::kDevice) return;
  if (mapping.device == timeline_.device_of(stream)) return;
  checker_.report({name, stream, timeline_.host_clock()}, "touches", span,
                  "which are on another device");
}

void Machine::host_access(Span span, Access access) {
  const RaceChecker::Actor host{"the host", std::nullopt, timeline_.host_clock()};
  const Space space = space_at(span.data);
  if (space == Space::kPinned) checker_.access(host, span, access);
  if (space == Space::kDevice) checker_.report(host, "touches", span, "which are on the device");
}

std::byte* Machine::malloc(Space space, int device, size_t size) {
  if (!memory_.charge(space, device, size)) return nullptr;
  std::byte* data = memory_.map(space, device, size);
  if (data == nullptr) {
    memory_.refund(space, device, size);
    return nullptr;
  }
  back({data, size});
  if (space == Space::kPinned) count_pinning({data, size});
  return data;
}

bool Machine::pin(Span span) {
  if (!memory_.charge(Space::kPinned, 0, span.size)) return false;
  memory_.adopt_pinned(span);
  count_pinning(span);
  return true;
}

void Machine::count_pinning(Span span) {
  checker_.allocate(span);
  timeline_.advance(static_cast<double>(span.size) / config_.speeds.pinning_bandwidth);
}

void Machine::free(const void* data) {
  const Mapping mapping = memory_.find({data, 1});
  const bool pinned = mapping.space == Space::kPinned;
  for (int device = 0; device < config_.devices; ++device) {
    if (pinned || device == mapping.device) timeline_.synchronize_device(device);
  }
  checker_.free({"the host", std::nullopt, timeline_.host_clock()}, mapping.span);
  checker_.forget(mapping.span);
  tags_.erase(mapping.span);
  memory_.unmap(data);
  memory_.refund(mapping.space, mapping.device, mapping.span.size);
}

// In hollow mode, that covers the segments that torch cuts its small blocks from.
void Machine::back(Span span) {
  if (holds_bytes(span.size / 2)) std::memset(span.bytes(), kPoison, span.size);
}

void Machine::unback(Span span) {
  checker_.free({"the host", std::nullopt, timeline_.host_clock()}, span);
  checker_.forget(span);
  tags_.erase(span);
  madvise(span.bytes(), span.size, MADV_DONTNEED);
}

void Machine::begin_block(Span span) {
  checker_.allocate(span);
  holds_bytes(span.size) ? tags_.erase(span) : tags_.set(span, kUnwritten);
}

// The poison follows the block's last use, not the stream's last work: whoever is rightly ordered
// after that use must not be hit by it.
void Machine::end_block(StreamId owner, Span span) {
  const VectorClock uses =
      checker_.free({"the allocator", owner, timeline_.record(owner).clock}, span);
  if (!holds_bytes(span.size)) return;
  timeline_.after(uses, [span] { std::memset(span.bytes(), kPoison, span.size); });
}

void Machine::corrupt(std::string_view name, Fault fault) {
  corrupted_ = name;
  corruption_ = fault;
}

}  // namespace ebbtide::sim
