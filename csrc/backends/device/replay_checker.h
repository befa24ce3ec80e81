#pragma once

#include <deque>
#include <set>
#include <stdexcept>
#include <string_view>
#include <unordered_set>

#include "backends/device/device_block.h"

namespace ebbtide {

// Of one block's bytes when it was dropped.
struct Digest {
  std::uint64_t proof_key = 0;  // of the operator that made the bytes, and their size
  bool whole = false;
  Device::Rows rows;                   // what it covers
  std::optional<std::uint64_t> value;  // once it has reached the host
};

// Checks that a rebuilt block has the bytes that were dropped, without making the host wait.
//
// A digest is the sums of a few rows of words, which one kernel writes to a ring on the device.
// They come to the host in batches, on a stream of their own, and are compared there. So a
// mismatch shows some time after the wrong bytes were used. Not thread-safe.
//
// Digests cover whole blocks until one has been compared for that operator and rough size. After
// that they cover a sample, in another place each time.
class ReplayChecker {
 public:
  static constexpr Bytes kSampleSize = kMiB;
  // The digests that can be on their way. With more, the host waits for the oldest.
  static constexpr std::int64_t kRingSlots = 1024;

  // What a difference between two digests disproves.
  enum class Claim { kRepeats, kSameInBlocks, kUnchanged, kOnlyReads };
  struct Replayed {
    Claim claim = Claim::kRepeats;
    std::string_view name;  // of the operator; it must last
    std::int64_t step = 0;

    std::runtime_error error() const;
  };

  explicit ReplayChecker(Device& device) : device_(device) {}
  ReplayChecker(const ReplayChecker&) = delete;
  ReplayChecker& operator=(const ReplayChecker&) = delete;
  ~ReplayChecker() { close(); }

  // Takes memory for the ring, unless it has some, and waits for the device. Throws NoRoom or
  // SpillError.
  void open(const std::shared_ptr<HostStore>& store);
  // Waits for every digest, and gives the memory back.
  void close() noexcept;

  // These two need it open, and their resident blocks hold at least 64 bytes.
  // A whole digest of a large block needs a little scratch. Unless it `may_allocate`, it samples.
  void note_original(DeviceBlock& block, std::uint64_t operator_kind, bool may_allocate);
  // Throws NoRoom, and can then be called again.
  void compare(const DeviceBlock& dropped, DeviceBlock& rebuilt, Replayed replayed);

  // These need it open too, and throw NoRoom. Bytes that belong to no block are in use on the
  // current stream, and start and end at multiples of 8.
  std::shared_ptr<Digest> note_whole(DeviceBlock& block);
  std::shared_ptr<Digest> note_whole(os::Span bytes);
  void compare(std::shared_ptr<Digest> original, DeviceBlock& block, Replayed replayed);
  void compare(std::shared_ptr<Digest> original, std::byte* data, Replayed replayed);
  // Like `send`, but for every digest, whether or not it is to be compared.
  DeviceEventPtr send_all();
  // Waits until every digest has its value.
  void await_all();

  // Starts the copy of the digests so far. Returns what to wait for before every comparison can be
  // made, or null if none is outstanding.
  DeviceEventPtr send();
  // Makes the comparisons whose digests have arrived.
  void poll();
  // The first replay that differed, since the last call.
  std::optional<Replayed> take_mismatch() { return std::exchange(mismatch_, std::nullopt); }

 private:
  struct Slot {
    std::shared_ptr<Digest> original;
    std::optional<Replayed> replayed;  // empty if the slot holds the original itself
  };
  struct Batch {
    std::int64_t end = 0;
    DeviceEventPtr arrival;
  };

  void take(DeviceBlock& block, Slot slot);
  void take(std::byte* data, StreamId stream, Slot slot);
  void send_batch();
  void read_oldest_batch();

  Device& device_;
  std::shared_ptr<HostStore> store_;
  std::unique_ptr<Buffer> on_device_;
  os::Span on_host_;

  // Digests are numbered in the order they were taken, and `slots_` starts at number `read_`.
  std::deque<Slot> slots_;
  std::int64_t read_ = 0;
  std::int64_t sent_ = 0;
  std::int64_t comparisons_end_ = 0;  // one past the last rebuilt block's
  std::set<StreamId> writers_;        // of the digests that are not sent yet
  std::deque<Batch> batches_;

  std::unordered_set<std::uint64_t> proved_;
  std::uint64_t samples_ = 0;
  std::optional<Replayed> mismatch_;
};

}  // namespace ebbtide
