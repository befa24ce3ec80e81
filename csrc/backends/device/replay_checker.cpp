#include "backends/device/replay_checker.h"

#include <bit>

#include "base/errors.h"
#include "os/checksum.h"

namespace ebbtide {
namespace {

constexpr Bytes kWord = sizeof(std::uint64_t);
constexpr std::int64_t kDigestRows = 8;
constexpr Bytes kDigestSize = kDigestRows * kWord;
constexpr Bytes kRingSize = ReplayChecker::kRingSlots * kDigestSize;
// It divides the ring, so no batch wraps around.
constexpr std::int64_t kBatchSlots = 128;

// The rows overlap by a few words, so that the last one ends with the last whole word.
Device::Rows all_rows(Bytes length) {
  const Bytes stride = round_down(length / kDigestRows, kWord);
  return {.count = kDigestRows,
          .length = round_down(length, kWord) - (kDigestRows - 1) * stride,
          .stride = stride};
}

Device::Rows sampled_rows(Bytes length, std::uint64_t serial) {
  Device::Rows rows = all_rows(length);
  const Bytes part = ReplayChecker::kSampleSize / kDigestRows;
  const auto parts = static_cast<std::uint64_t>(round_up(rows.length, part) / part);
  // Scrambled, or a tensor that is dropped in every step could get the same part each time.
  const auto chosen = static_cast<Bytes>(((serial * 0x9e3779b97f4a7c15) >> 32U) % parts);
  rows.offset = std::min(chosen * part, rows.length - part);
  rows.length = part;
  return rows;
}

std::shared_ptr<Digest> whole_digest(Bytes length) {
  return std::make_shared<Digest>(Digest{.whole = true, .rows = all_rows(length), .value = {}});
}

Bytes offset_in_ring(std::int64_t number) {
  return number % ReplayChecker::kRingSlots * kDigestSize;
}

}  // namespace

std::runtime_error ReplayChecker::Replayed::error() const {
  const auto cause = [&]() -> std::string {
    const std::string called(name);
    switch (claim) {
      case Claim::kRepeats:
        return "a tensor that was dropped cannot be recomputed: " + called +
               " gave another result than in the forward pass";
      case Claim::kSameInBlocks:
        return "the chain that ends in " + called + " gave other bits in other blocks of rows";
      case Claim::kOnlyReads:
        return called + " has changed an argument that it does not declare as written";
      case Claim::kUnchanged:
        break;
    }
    return "native code has changed a tensor outside any operator, or without declaring it";
  };
  return std::runtime_error(
      "ebbtide: " + cause() + ". That was in step " + std::to_string(step) +
      " of the session, and the device has used the result, so gradients and weights from that "
      "step on may be wrong. Resume from an earlier checkpoint, with recompute=False or "
      "--no-recompute.");
}

void ReplayChecker::open(const std::shared_ptr<HostStore>& store) {
  if (store_) return;
  std::unique_ptr<Buffer> ring = device_.allocate(kRingSize);
  // Any stream may write the ring, and the last user of its bytes may still be at work.
  device_.record_event(device_.current_stream())->synchronize();
  on_host_ = store->set_aside(kRingSize);
  on_device_ = std::move(ring);
  store_ = store;
}

void ReplayChecker::close() noexcept {
  if (!store_) return;
  try {
    await_all();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device has failed, which its next use reports.
  }
  slots_.clear();
  writers_.clear();
  batches_.clear();
  proved_.clear();
  read_ = sent_ = comparisons_end_ = 0;
  on_device_.reset();
  std::exchange(store_, nullptr)->put_back(on_host_);
}

void ReplayChecker::note_original(DeviceBlock& block, std::uint64_t operator_kind,
                                  bool may_allocate) {
  const auto digest = std::make_shared<Digest>();
  digest->proof_key = operator_kind * 64 + std::bit_width<std::uint64_t>(block.length_);
  const auto cover = [&](bool whole) {
    digest->whole = whole;
    digest->rows = whole ? all_rows(block.length_) : sampled_rows(block.length_, ++samples_);
    take(block, {.original = digest, .replayed = {}});
  };
  const bool small = block.length_ <= kSampleSize;
  try {
    cover(small || (may_allocate && !proved_.contains(digest->proof_key)));
  } catch (const NoRoom&) {
    cover(small);
  }
  block.digest_ = digest;
}

void ReplayChecker::compare(const DeviceBlock& dropped, DeviceBlock& rebuilt, Replayed replayed) {
  compare(dropped.digest_, rebuilt, replayed);
  if (dropped.digest_->whole) proved_.insert(dropped.digest_->proof_key);
}

std::shared_ptr<Digest> ReplayChecker::note_whole(DeviceBlock& block) {
  auto digest = whole_digest(block.length_);
  take(block, {.original = digest, .replayed = {}});
  return digest;
}

std::shared_ptr<Digest> ReplayChecker::note_whole(os::Span bytes) {
  auto digest = whole_digest(bytes.size);
  take(bytes.data, device_.current_stream(), {.original = digest, .replayed = {}});
  return digest;
}

void ReplayChecker::compare(std::shared_ptr<Digest> original, DeviceBlock& block,
                            Replayed replayed) {
  take(block, {.original = std::move(original), .replayed = replayed});
}

void ReplayChecker::compare(std::shared_ptr<Digest> original, std::byte* data, Replayed replayed) {
  take(data, device_.current_stream(), {.original = std::move(original), .replayed = replayed});
}

// On the block's own stream, which its buffer is freed behind.
void ReplayChecker::take(DeviceBlock& block, Slot slot) {
  block.hand_to(block.user_);
  take(block.data(), block.user_, std::move(slot));
}

void ReplayChecker::take(std::byte* data, StreamId stream, Slot slot) {
  const std::int64_t number = read_ + std::ssize(slots_);
  if (number % kBatchSlots == 0) {
    send_batch();
    poll();
  }
  if (std::ssize(slots_) == kRingSlots) read_oldest_batch();
  device_.sum_rows(data, slot.original->rows, on_device_->data() + offset_in_ring(number), stream);
  writers_.insert(stream);
  if (slot.replayed) comparisons_end_ = number + 1;
  slots_.push_back(std::move(slot));
}

DeviceEventPtr ReplayChecker::send_all() {
  send_batch();
  return batches_.empty() ? nullptr : batches_.back().arrival;
}

void ReplayChecker::await_all() {
  send_batch();
  while (!batches_.empty()) read_oldest_batch();
}

DeviceEventPtr ReplayChecker::send() {
  if (comparisons_end_ <= read_) return nullptr;
  if (comparisons_end_ > sent_) send_batch();
  return batches_.back().arrival;
}

void ReplayChecker::send_batch() {
  const std::int64_t end = read_ + std::ssize(slots_);
  if (end == sent_) return;
  const StreamId stream = device_.check_stream();
  for (const StreamId writer : writers_) device_.record_event(writer)->block(stream);
  const Bytes offset = offset_in_ring(sent_);
  device_.copy_to_host({.to = on_host_.data + offset,
                        .from = on_device_->data() + offset,
                        .size = (end - sent_) * kDigestSize},
                       stream);
  batches_.push_back({.end = end, .arrival = device_.record_event(stream)});
  sent_ = end;
  writers_.clear();
}

void ReplayChecker::poll() {
  while (!batches_.empty() && batches_.front().arrival->reached()) read_oldest_batch();
}

void ReplayChecker::read_oldest_batch() {
  const Batch& batch = batches_.front();
  if (!batch.arrival->reached()) batch.arrival->synchronize();
  for (; read_ < batch.end; ++read_, slots_.pop_front()) {
    const auto& [original, replayed] = slots_.front();
    const std::uint64_t value = checksum(on_host_.part(offset_in_ring(read_), kDigestSize));
    if (!replayed) {
      original->value = value;
    } else if (original->value != value && !mismatch_) {
      mismatch_ = replayed;
    }
  }
  batches_.pop_front();
}

}  // namespace ebbtide
