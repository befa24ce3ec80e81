#pragma once

#include <array>

#include "backends/device/host/host_store.h"

namespace ebbtide {

// Measures a device's link to the host: once at the start, and then on a few of each step's copies,
// since other devices and programs may come to share it. Not thread-safe.
class LinkMeter {
 public:
  struct Speed {
    double out = 12e9;  // bytes a second
    double in = 12e9;
    double pin = 2e9;
    Seconds latency = 10e-6;
  };
  enum Direction { kOut, kIn };

  explicit LinkMeter(Device& device) : device_(device) {}

  // It waits for the device. Throws NoRoom.
  void probe(HostStore& store, HostStore::Client& client, Bytes size);
  // Queues a copy, and returns its end. `copy` must call its argument once the stream has been told
  // all that it must wait for.
  DeviceEventPtr time(Direction direction, Bytes size,
                      const std::function<DeviceEventPtr(const Piece::AtStart&)>& copy);
  // The speeds change only here, and only by a clear margin, so that equal steps stay equal.
  void end_step();
  const Speed& speed() const { return speed_; }

 private:
  struct Sample {
    DeviceEventPtr start;
    DeviceEventPtr end;
    Bytes size = 0;
  };

  DeviceEventPtr timestamp(Direction direction) const;
  double rate(Bytes size, Seconds seconds) const;

  Device& device_;
  Speed speed_;
  std::array<std::vector<Sample>, 2> samples_;
  std::array<int, 2> copies_{};
};

}  // namespace ebbtide
