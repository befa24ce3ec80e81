#include "backends/device/host/link_meter.h"

#include <algorithm>

namespace ebbtide {
namespace {

constexpr Bytes kLeastTimed = kMiB;
constexpr int kCopiesPerSample = 4;
constexpr std::size_t kLeastSamples = 3;
constexpr std::size_t kMostSamples = 15;
constexpr double kClearChange = 1.15;

}  // namespace

DeviceEventPtr LinkMeter::timestamp(Direction direction) const {
  return device_.record_event(direction == kOut ? device_.out_stream() : device_.in_stream(),
                              Device::Timed::kYes);
}

double LinkMeter::rate(Bytes size, Seconds seconds) const {
  return static_cast<double>(size) / std::max({seconds - speed_.latency, seconds / 4, 1e-9});
}

void LinkMeter::probe(HostStore& store, HostStore::Client& client, Bytes size) {
  const auto held = store.lock();
  const std::unique_ptr<Buffer> buffer = device_.allocate(size);
  device_.record_event(device_.current_stream())->synchronize();
  const auto seconds_of = [&](Direction direction, const auto& work) {
    const DeviceEventPtr start = timestamp(direction);
    work();
    const DeviceEventPtr end = timestamp(direction);
    end->synchronize();
    return end->since(*start);
  };
  const auto fastest = [&](Direction direction, const auto& copy) {
    return std::min(
        {seconds_of(direction, copy), seconds_of(direction, copy), seconds_of(direction, copy)});
  };

  // An idle stream reaches an event at once, and so times the host.
  std::shared_ptr<Piece> piece;
  const Bytes pinned_before = store.pool().held();
  const Seconds pinning = seconds_of(kOut, [&] { piece = store.new_piece(client, size); });
  if (store.pool().held() > pinned_before) speed_.pin = rate(size, pinning);

  speed_.latency = fastest(kOut, [&] { piece->fill(buffer->data(), 1); });
  speed_.out = rate(size, fastest(kOut, [&] { piece->fill(buffer->data(), size); }));
  speed_.in = rate(size, fastest(kIn, [&] { piece->copy(0, buffer->data(), size); }));
}

DeviceEventPtr LinkMeter::time(Direction direction, Bytes size,
                               const std::function<DeviceEventPtr(const Piece::AtStart&)>& copy) {
  std::vector<Sample>& samples = samples_.at(direction);
  if (size < kLeastTimed || samples.size() == kMostSamples ||
      ++copies_.at(direction) % kCopiesPerSample != 0) {
    return copy({});
  }
  DeviceEventPtr start;
  DeviceEventPtr end = copy([&] { start = timestamp(direction); });
  samples.push_back({start, timestamp(direction), size});
  return end;
}

// It goes by the median, since a copy may also have waited for one of the program's.
void LinkMeter::end_step() {
  for (const Direction direction : {kOut, kIn}) {
    std::vector<Sample>& samples = samples_.at(direction);
    std::vector<double> rates;
    for (const auto& [start, end, size] : samples) {
      if (!end->reached()) break;
      rates.push_back(rate(size, end->since(*start)));
    }
    if (rates.size() < kLeastSamples) continue;
    samples.clear();
    copies_.at(direction) = 0;
    std::ranges::sort(rates);
    const double median = rates[rates.size() / 2];
    double& speed = direction == kOut ? speed_.out : speed_.in;
    if (median > kClearChange * speed || speed > kClearChange * median) speed = median;
  }
}

}  // namespace ebbtide
