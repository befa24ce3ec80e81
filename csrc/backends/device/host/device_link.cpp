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
      largest_pack_(pack),
      paced_(probe > 0) {
  try {
    if (probe > 0) meter_.probe(*store_, client_, std::min(probe, store_->largest_piece()));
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

void DeviceLink::advance(Seconds seconds) {
  clock_before_ = clock_;
  clock_ += seconds;
  store_->reap();
  if (group_piece_ && clock_ >= group_since_ + kLinger) try_send_group();
  pump_out();
  pump_in();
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
  const bool may_wait = reserve_below(*departure, lender);
  departure->start();
  const Seconds due = may_wait ? clock_ : std::numeric_limits<Seconds>::infinity();
  try {
    if (!copy_out_until(*departure, due)) departing_.push_back(departure);
  } catch (...) {
    departure->cancel();
    throw;
  }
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

// Pieces that would push others out of pinned memory are taken only when their turn comes, since
// that makes the host wait.
bool DeviceLink::reserve_below(Departure& departure, const Lender& lender) {
  DeviceBlock& block = departure.block;
  block.depend_on_copy(true);
  try {
    if (lender || !store_->would_spill(block.length_)) {
      if (take_all_pieces(departure, lender)) return paced_ && !lender;
    } else if (paced_ && !promise_broken_) {
      store_->promise(block.length_);
      departure.promised = block.length_;
      return true;
    }
    return false;
  } catch (...) {
    block.forget_copy();
    throw;
  }
}

// False if the system has refused to pin more on the way, so that the rest must push others out.
bool DeviceLink::take_all_pieces(Departure& departure, const Lender& lender) {
  const Bytes length = departure.block.length_;
  const Bytes cap = store_->pool().cap();
  while (departure.held < length && (lender || store_->pool().cap() == cap))
    add_piece(departure, lender);
  return departure.held == length;
}

void DeviceLink::add_piece(Departure& departure, const Lender& lender) {
  DeviceBlock& block = departure.block;
  const Bytes largest = store_->largest_piece(lender.get());
  Bytes size = std::min(block.length_ - departure.held, largest);
  // Slabs are powers of two, and pieces of some sizes would leave half of each unused.
  if (!lender && largest % size > largest / 8)
    size = static_cast<Bytes>(std::bit_floor<std::uint64_t>(size));
  const Bytes promised = std::min(size, departure.promised);
  departure.promised -= promised;
  store_->withdraw_promise(promised);
  try {
    block.copy_.push_back({store_->new_piece(client_, size, lender), 0, size});
  } catch (const NoRoom&) {
    promise_broken_ = promise_broken_ || promised > 0;
    throw;
  }
  if (block.source.file)
    block.copy_.back().piece->set_source(block.source.part(departure.held, size));
  departure.held += size;
}

void DeviceLink::copy_out(Departure& departure) {
  const auto held = store_->lock();
  DeviceBlock& block = departure.block;
  if (departure.sent == departure.held) add_piece(departure, nullptr);
  const DeviceBlock::Part& part = block.copy_[departure.parts];
  for (const DeviceEventPtr& event : std::exchange(departure.ready, {})) {
    event->block(device_.out_stream());
  }
  block.departure_ = meter_.time(LinkMeter::kOut, part.size, [&](const Piece::AtStart& at_start) {
    return part.piece->fill(block.data() + departure.sent, part.size, at_start);
  });
  if (departure.to_disk) part.piece->send_to_disk();
  count(outbound_, part.size, speed().out);
  departure.next_start += time_of(part.size, speed().out);
  departure.sent += part.size;
  ++departure.parts;
}

bool DeviceLink::copy_out_until(Departure& departure, Seconds time) {
  while (!departure.queued() && departure.next_start <= time) copy_out(departure);
  return departure.queued();
}

void DeviceLink::pump_out() {
  for (; !departing_.empty(); departing_.pop_front()) {
    Departure& departure = *departing_.front();
    try {
      if (!copy_out_until(departure, clock_)) return;
    } catch (const std::exception&) {
      // It is tried again, and reported, when it is waited for.
    }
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
  count(outbound_, size, speed().out);
  out_free_ = std::max(out_free_, clock_) + time_of(size, speed().out);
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
  pump_in();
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
      auto held = part.piece->store().lock();
      part.piece->fetch();
      part.piece->copy(part.offset + from - start, to.data + from - offset, size)->block(stream);
      held.unlock();  // other copies may take another store's lock
      wait_until(occupy_inbound(size, clock_));
    }
    start += part.size;
  }
}

void DeviceLink::pump_in() {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    // Reads from the disk start at once, whatever the link is doing.
    if (is_inbound_full() && !store_->has_spilled()) return;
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
    } else if (!part.piece->prefetch() || is_inbound_full()) {
      return false;
    }
    if (part.piece.use_count() > 1 && copy_in_with_neighbours(arrival)) break;
    arrival.room->block(device_.in_stream());
    block.arrival_ = meter_.time(LinkMeter::kIn, part.size, [&](const Piece::AtStart& at_start) {
      return part.piece->copy(part.offset, block.data() + arrival.bytes, part.size, at_start);
    });
    arrival.end = occupy_inbound(part.size, arrival.since);
    arrival.bytes += part.size;
    ++arrival.parts;
  }
  return true;
}

bool DeviceLink::copy_in_with_neighbours(const Arrival& arrival) {
  Piece& piece = *arrival.block.copy_.front().piece;
  std::vector<Arrival*> members;
  Seconds since = 0;
  Bytes first = kUnlimited;
  Bytes last = 0;
  for (const auto& other : waiting_) {
    if (other->queued() || other->block.copy_.front().piece.get() != &piece) continue;
    const DeviceBlock::Part& part = members.emplace_back(other.get())->block.copy_.front();
    since = std::max(since, other->since);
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
  occupy_inbound(last - first, since);
  for (Arrival* member : members) {
    member->block.arrival_ = end;
    member->end = in_free_;
    member->parts = 1;
  }
  return true;
}

Seconds DeviceLink::time_of(Bytes size, double rate) const {
  return speed().latency + static_cast<double>(size) / rate;
}

void DeviceLink::count(Traffic& traffic, Bytes size, double rate) const {
  traffic.bytes += size;
  traffic.seconds += time_of(size, rate);
  ++traffic.transfers;
}

// A copy that is queued right after a kernel runs beside it.
Seconds DeviceLink::occupy_inbound(Bytes size, Seconds since) {
  count(inbound_, size, speed().in);
  return in_free_ = std::max({in_free_, since, clock_before_}) + time_of(size, speed().in);
}

void DeviceLink::wait_until(Seconds time) {
  if (time <= clock_) return;
  stall_ += time - clock_;
  clock_before_ = std::exchange(clock_, time);
  pump_out();
  pump_in();
}

}  // namespace ebbtide
