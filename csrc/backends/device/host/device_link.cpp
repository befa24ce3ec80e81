#include "backends/device/host/device_link.h"

#include <bit>

#include "backends/device/host/transfers.h"
#include "base/errors.h"

namespace ebbtide {
namespace {

// Above this, a copy's fixed cost is small beside its time on the link.
constexpr Bytes kLargestGrouped = kMiB;
// How long a small block waits for company, on the link's clock.
constexpr Seconds kLinger = 100e-6;

}  // namespace

DeviceLink::DeviceLink(Device& device, std::shared_ptr<HostStore> store, Bytes group, Bytes probe,
                       Bytes pack)
    : device_(device),
      store_(std::move(store)),
      client_(store_->join(device)),
      largest_pack_(pack) {
  try {
    if (probe > 0) measure(std::min(probe, store_->largest_piece()));
  } catch (const NoRoom&) {
    // The device is full. The link works with a guess.
  }
  widen(std::min(group, store_->largest_piece()));
  usual_group_ = staged_;
}

void DeviceLink::widen(Bytes size) {
  if (size <= staged_) return;
  send_group();
  try {
    auto gathered = std::make_unique<DeviceBlock>(device_, device_.allocate(size), size, true);
    auto scattered = std::make_unique<DeviceBlock>(device_, device_.allocate(size), size, true);
    // From here on, each is used by one side stream alone.
    gathered->hand_to(device_.out_stream());
    scattered->hand_to(device_.in_stream());
    if (staged_ == usual_group_) usual_ = {std::move(gathered_), std::move(scattered_)};
    gathered_ = std::move(gathered);
    scattered_ = std::move(scattered);
    staged_ = size;
  } catch (const NoRoom&) {
    // The device is full. The link works with smaller groups, or none.
  }
}

void DeviceLink::measure(Bytes size) {
  const auto held = store_->lock();
  DeviceBlock block(device_, device_.allocate(size), size, true);
  const std::shared_ptr<Piece> piece = store_->new_piece(client_, size);
  const auto fastest = [&](StreamId stream, const auto& copy) {
    block.hand_to(stream);
    Seconds best = 1;
    for (int round = 0; round < 3; ++round) {
      const DeviceEventPtr start = device_.record_event(stream, Device::Timed::kYes);
      copy();
      const DeviceEventPtr end = device_.record_event(stream, Device::Timed::kYes);
      end->synchronize();
      best = std::min(best, end->since(*start));
    }
    return best;
  };
  speed_.latency = fastest(device_.out_stream(), [&] { piece->fill(block.data(), 1); });
  const auto rate = [&](Seconds seconds) {
    return static_cast<double>(size) / std::max({seconds - speed_.latency, seconds / 4, 1e-9});
  };
  speed_.out = rate(fastest(device_.out_stream(), [&] { piece->fill(block.data(), size); }));
  speed_.in = rate(fastest(device_.in_stream(), [&] { piece->copy(0, block.data(), size); }));
}

void DeviceLink::advance(Seconds seconds) {
  clock_ += seconds;
  store_->reap();
  if (group_piece_ && clock_ >= group_since_ + kLinger) try_send_group();
  pump();
}

void DeviceLink::try_send_group() {
  try {
    send_group();
  } catch (const std::exception&) {
    // It is tried again, and reported, when a member is waited for.
  }
}

void DeviceLink::narrow() {
  if (staged_ == usual_group_) return;
  try_send_group();
  if (!group_.empty()) return;
  gathered_ = std::move(usual_[0]);
  scattered_ = std::move(usual_[1]);
  staged_ = usual_group_;
}

void DeviceLink::stop_grouping() {
  send_group();
  usual_ = {};
  usual_group_ = staged_ = 0;
  gathered_.reset();
  scattered_.reset();
}

CompletionPtr DeviceLink::swap_out(DeviceBlock& block, bool to_disk, const Lender& lender,
                                   Bytes pack) {
  auto departure = std::make_shared<Departure>(*this, block, to_disk);
  if (claim_clean_copy(block)) {
    // A copy that was withdrawn may still be on its way.
    departure->end = block.departure_ ? out_free_ : clock_;
    return departure;
  }
  block.forget_copy();
  const auto held = store_->lock();
  const bool small = !lender && block.size() <= std::min(usual_group_ / 2, kLargestGrouped);
  if (pack > 0 ? join_pack(departure, lender, pack)
               : small && join_group(departure, nullptr, usual_group_)) {
    if (pack == block.size()) try_send_group();
    return departure;
  }
  send_group();
  copy_out(block, to_disk, lender);
  departure->end = out_free_;
  return departure;
}

bool DeviceLink::claim_clean_copy(DeviceBlock& block) {
  if (block.copy_.empty()) return false;
  const HostStore& store = block.copy_.front().piece->store();
  const auto held = store.lock();  // or another device could discard the copy
  if (!block.has_clean_copy()) return false;
  Bytes spare = 0;
  for (const DeviceBlock::Part& part : block.copy_) spare += part.piece->spare_size();
  store.admit(spare);
  block.depend_on_copy(true);
  return true;
}

void DeviceLink::copy_out(DeviceBlock& block, bool to_disk, const Lender& lender) {
  block.precede(device_.out_stream());
  block.depend_on_copy(true);
  try {
    for (Bytes done = 0; done < block.length_;) {
      const Bytes size = std::min(block.length_ - done, store_->largest_piece(lender.get()));
      Piece& piece =
          *block.copy_
               .emplace_back(DeviceBlock::Part{store_->new_piece(client_, size, lender), 0, size})
               .piece;
      block.departure_ = piece.fill(block.data() + done, size);
      if (to_disk) piece.send_to_disk();
      occupy(out_free_, outbound_, size, speed_.out);
      done += size;
    }
  } catch (...) {
    block.forget_copy();
    throw;
  }
}

bool DeviceLink::join_pack(const std::shared_ptr<Departure>& departure, const Lender& lender,
                           Bytes pack) {
  const Bytes size = departure->block.size();
  if (pack == size && group_.empty()) return false;
  const Bytes room = std::min({pack, largest_pack_, store_->largest_piece(lender.get())});
  if (size > room) return false;
  // In steps, so that packs of many sizes do not each leave two holes.
  widen(std::min(static_cast<Bytes>(std::bit_ceil<std::uint64_t>(room)), largest_pack_));
  return size <= staged_ && join_group(departure, lender, std::min(room, staged_));
}

// `room` is the size of the group, if this block is its first.
bool DeviceLink::join_group(const std::shared_ptr<Departure>& departure, const Lender& lender,
                            Bytes room) {
  const Bytes size = departure->block.size();
  if (group_bytes_ + size > group_room_ || lender != group_lender_) send_group();
  if (!group_piece_) {
    try {
      group_piece_ = store_->new_piece(client_, room, lender);
    } catch (const NoRoom&) {
      return false;
    }
    group_lender_ = lender;
    group_room_ = room;
    group_since_ = clock_;
  }
  group_.push_back(departure);
  group_bytes_ += size;
  return true;
}

void DeviceLink::send_group() {
  const auto held = store_->lock();
  group_piece_.reset();
  if (group_.empty()) {
    group_lender_.reset();
    group_bytes_ = 0;
    return;
  }
  Bytes size = 0;
  std::vector<Device::Copy> copies;
  for (const auto& member : group_) {
    copies.push_back({gathered_->data() + size, member->block.data(), member->block.length_});
    size += member->block.size();
    member->block.precede(device_.out_stream());
  }
  // It fits in the room that was just given back.
  const std::shared_ptr<Piece> piece = store_->new_piece(client_, size, group_lender_);
  const bool alone = copies.size() == 1;
  if (!alone) device_.copy_within(copies, device_.out_stream());
  const DeviceEventPtr end = alone ? piece->fill(copies.front().from, copies.front().size)
                                   : piece->fill(gathered_->data(), size);
  occupy(out_free_, outbound_, size, speed_.out);
  for (std::size_t i = 0; i < group_.size(); ++i) {
    DeviceBlock& block = group_[i]->block;
    block.copy_.push_back({piece, copies[i].to - gathered_->data(), copies[i].size});
    block.depend_on_copy(true);
    block.departure_ = end;
    group_[i]->end = out_free_;
  }
  piece->depend(-1);
  if (std::ranges::all_of(group_, &Departure::to_disk)) piece->send_to_disk();
  group_.clear();
  group_lender_.reset();
  group_bytes_ = 0;
}

CompletionPtr DeviceLink::swap_in(DeviceBlock& block, WorkQueue::Urgency urgency) {
  if (observer_) observer_(block.size());
  block.take_buffer();
  std::shared_ptr<Arrival> arrival;
  try {
    arrival = std::make_shared<Arrival>(*this, block, device_.record_event(block.user_));
  } catch (...) {
    block.free_buffer();
    throw;
  }
  waiting_.insert(urgency == WorkQueue::Urgency::kUrgent ? waiting_.begin() : waiting_.end(),
                  arrival);
  pump();
  return arrival;
}

void DeviceLink::read(DeviceBlock& block, Bytes offset, os::Span to) {
  const StreamId stream = device_.current_stream();
  device_.record_event(stream)->block(device_.in_stream());
  Bytes start = 0;
  for (const DeviceBlock::Part& part : block.copy_) {
    const Bytes from = std::max(offset, start);
    const Bytes size = std::min(offset + to.size, start + part.size) - from;
    if (size > 0) {
      const auto held = part.piece->store().lock();
      part.piece->fetch();
      part.piece->copy(part.offset + from - start, to.data + from - offset, size)->block(stream);
      wait_until(occupy(in_free_, inbound_, size, speed_.in));
    }
    start += part.size;
  }
}

void DeviceLink::pump() {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    Arrival& arrival = **next;
    const auto& copy = arrival.block.copy_;
    const bool lingers =
        copy.size() == 1 && copy.front().piece.use_count() > 1 && clock_ < arrival.since + kLinger;
    try {
      if (lingers ? (copy.front().piece->prefetch(), false) : copy_in(arrival, false)) {
        next = waiting_.erase(next);
        continue;
      }
    } catch (const std::exception&) {
      // It is tried again, and reported, when it is waited for.
    }
    ++next;
  }
}

// Returns whether all of its copies are queued.
bool DeviceLink::copy_in(Arrival& arrival, bool wait) {
  if (arrival.queued()) return true;
  DeviceBlock& block = arrival.block;
  // Or another device could take a piece's pinned memory between its read and its copy.
  const auto held = block.copy_.front().piece->store().lock();
  while (!arrival.queued()) {
    const DeviceBlock::Part& part = block.copy_[arrival.parts];
    for (std::size_t i = arrival.parts; i < block.copy_.size(); ++i)
      block.copy_[i].piece->prefetch();
    if (wait) {
      part.piece->fetch();
    } else if (!part.piece->prefetch()) {
      return false;
    }
    if (part.piece.use_count() > 1 && copy_in_with_neighbours(arrival)) break;
    arrival.room->block(device_.in_stream());
    block.arrival_ = part.piece->copy(part.offset, block.data() + arrival.bytes, part.size);
    arrival.end = occupy(in_free_, inbound_, part.size, speed_.in);
    arrival.bytes += part.size;
    ++arrival.parts;
  }
  return true;
}

bool DeviceLink::copy_in_with_neighbours(const Arrival& arrival) {
  Piece& piece = *arrival.block.copy_.front().piece;
  std::vector<Arrival*> members;
  Bytes first = kUnlimited;
  Bytes last = 0;
  for (const auto& other : waiting_) {
    if (other->queued() || other->block.copy_.front().piece.get() != &piece) continue;
    const DeviceBlock::Part& part = members.emplace_back(other.get())->block.copy_.front();
    first = std::min(first, part.offset);
    last = std::max(last, part.offset + part.size);
  }
  if (members.size() < 2 || last - first > staged_) return false;
  piece.copy(first, scattered_->data(), last - first);
  std::vector<Device::Copy> copies;
  for (const Arrival* member : members) {
    const DeviceBlock::Part& part = member->block.copy_.front();
    copies.push_back({member->block.data(), scattered_->data() + part.offset - first, part.size});
    member->room->block(device_.in_stream());
  }
  device_.copy_within(copies, device_.in_stream());
  const DeviceEventPtr end = device_.record_event(device_.in_stream());
  occupy(in_free_, inbound_, last - first, speed_.in);
  for (Arrival* member : members) {
    member->block.arrival_ = end;
    member->end = in_free_;
    member->parts = 1;
  }
  return true;
}

Seconds DeviceLink::occupy(Seconds& queue, Traffic& traffic, Bytes size, double speed) const {
  const Seconds seconds = speed_.latency + static_cast<double>(size) / speed;
  traffic.bytes += size;
  traffic.seconds += seconds;
  ++traffic.transfers;
  return queue = std::max(queue, clock_) + seconds;
}

void DeviceLink::wait_until(Seconds time) {
  stall_ += std::max(time - clock_, 0.0);
  clock_ = std::max(time, clock_);
}

}  // namespace ebbtide
