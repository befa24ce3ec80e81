// Glossary
//   storage   the bytes behind a tensor and all its views; the only unit that is moved
//   tier      where bytes live: RAM on top, the spill file below
//   resident  in the top tier
//   swap      copy to the tier below, free the top-tier bytes, copy back before the next use
//   drop      free the bytes, and rebuild them before the next use
//   recipe    the recorded operator that made some bytes; running it again is a replay
//   exposed   code outside an operator may know the storage's address
//   step      one period of the training loop
//   trace     a step's operators, their times, and the storages that each uses
//   slot      a storage's role in a trace
//   gap       the operators between two uses of a slot
//   plan      which gaps are spent swapped out or dropped, and when each load starts
//   rescue    an unplanned eviction, to make room now
//   timeline  what really happened in a step, for reports
//   hint      what a manual control says about a storage: keep it, or swap it
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <string>

namespace ebbtide {

// Signed, because most arithmetic on sizes asks how much is left.
using Bytes = std::int64_t;
using Seconds = double;

inline constexpr Bytes kKiB = 1024;
inline constexpr Bytes kMiB = 1024 * kKiB;
inline constexpr Bytes kGiB = 1024 * kMiB;
// Beyond any machine, and safe to add to.
inline constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max() / 4;

// Counts up and is never reused, unlike an address.
enum class StorageId : std::uint64_t { kNone = 0 };

constexpr Bytes round_down(Bytes size, Bytes unit) { return size / unit * unit; }
constexpr Bytes round_up(Bytes size, Bytes unit) { return round_down(size + unit - 1, unit); }

struct Interval {
  Seconds start = 0;
  Seconds end = 0;
};

inline Seconds now() {
  return std::chrono::duration<Seconds>(std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

// Tests pass the engine one that they advance themselves.
using Clock = Seconds (*)();

// Such as "1.65 GiB".
std::string format_size(Bytes size);

}  // namespace ebbtide
