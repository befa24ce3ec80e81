#include "backends/device/host/host_store.h"

#include <algorithm>
#include <bit>

#include "base/errors.h"

namespace ebbtide {
namespace {

constexpr Bytes kLargestPiece = 64 * kMiB;
constexpr Bytes kLeastRing = 8 * kMiB;
constexpr const char* kUsedUp = "the host budget and the disk budget are used up";

Bytes largest_piece_for(Bytes cap) {
  return std::min(kLargestPiece, static_cast<Bytes>(std::bit_floor<std::uint64_t>(cap / 8)));
}

// The program may take a block from its pool and use it at once, so stream order is not enough.
class CopiesEnded final : public Completion {
 public:
  explicit CopiesEnded(DeviceEventPtr last) : last_(std::move(last)) {}

  bool done() const override { return last_->reached(); }
  void wait() override { last_->synchronize(); }
  bool cancel() override { return false; }

 private:
  const DeviceEventPtr last_;
};

}  // namespace

HostStore::HostStore(std::shared_ptr<SlabSource> pinned, Bytes cap, std::shared_ptr<SpillFile> file,
                     Bytes disk_cap)
    : cap_(std::max(cap, kLeastCap)),
      file_(std::move(file)),
      disk_cap_(disk_cap),
      pool_({.cap = cap_,
             .alignment = os::page_size(),
             .largest_early_slab = kLargestPiece,
             .least_ring = kLeastRing,
             .before_free = [this] { before_unmapping(); }},
            std::move(pinned)) {}

HostStore::Client& HostStore::join(Device& device) {
  const auto held = lock();
  for (Client& client : clients_) {
    if (&client.device == &device) return client;
  }
  return clients_.emplace_back(device);
}

Bytes HostStore::left_for(const Client& client, Bytes total) const {
  const auto held = lock();
  return total >= kUnlimited ? kUnlimited : total - (depended_on_ - client.depended_on);
}

Bytes HostStore::share_for(const Client& client, Bytes total) const {
  const auto held = lock();
  if (total >= kUnlimited) return kUnlimited;
  Bytes unclaimed = total + client.most_depended_on;
  for (const Client& each : clients_) unclaimed -= each.most_depended_on;
  return std::max<Bytes>(unclaimed, total / std::ssize(clients_));
}

std::vector<DeviceEventPtr> HostStore::copies_on_freed_memory() const {
  std::vector<DeviceEventPtr> events;
  for (const Client& client : clients_) {
    if (client.freed_filled.event) events.push_back(client.freed_filled.event);
    if (client.freed_copied.event) events.push_back(client.freed_copied.event);
  }
  return events;
}

void HostStore::await_freed_memory() const {
  for (const DeviceEventPtr& event : copies_on_freed_memory()) event->synchronize();
}

void HostStore::before_unmapping() const noexcept {
  try {
    await_freed_memory();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed copies nothing more.
  }
}

Bytes HostStore::largest_piece(const PinnedPool* lender) const {
  return lender == nullptr ? largest_piece_for(pool_.cap()) : kLargestPiece;
}

Bytes HostStore::pageable() const {
  const auto held = lock();
  return pageable_ ? pageable_->held() : 0;
}

bool HostStore::would_spill(Bytes size) const {
  const auto held = lock();
  return can_spill() &&
         depended_on_ + promised_ + set_aside_bytes_ + size > pool_.cap() - staging();
}

bool HostStore::pin_more() {
  const auto held = lock();
  return pool_.grow(largest_piece());
}

void HostStore::promise(Bytes size) {
  const auto held = lock();
  admit(size);
  promised_ += size;
}

void HostStore::withdraw_promise(Bytes size) noexcept {
  const auto held = lock();
  promised_ -= size;
}

void HostStore::admit(Bytes size) const {
  const auto held = lock();
  const Bytes on_disk = depended_on_ + promised_ + set_aside_bytes_ + size - (cap_ - staging());
  if (can_spill() && size > 0 && on_disk > (file_ ? disk_cap_ : 0)) {
    throw NoRoom(kUsedUp, size);
  }
}

void HostStore::depend(Entry& entry, int change) {
  const Bytes size = entry.lender ? 0 : entry.size;
  const Bytes before = entry.dependents > 0 ? size : 0;
  entry.dependents += change;
  const Bytes growth = (entry.dependents > 0 ? size : 0) - before;
  Client& client = *entry.client;
  depended_on_ += growth;
  client.depended_on += growth;
  client.most_depended_on = std::max(client.most_depended_on, client.depended_on);
}

std::shared_ptr<Piece> HostStore::new_piece(Client& client, Bytes size,
                                            const std::shared_ptr<PinnedPool>& lender) {
  const auto held = lock();
  if (lender) return borrow(client, size, lender);
  size = round_up(size, os::page_size());
  admit(size);
  const os::Span host = acquire(size, For::kWrite);
  const auto place =
      in_host_.insert(in_host_.end(), {.client = &client, .size = size, .host = host});
  depend(*place, 1);
  return std::make_shared<Piece>(shared_from_this(), place);
}

os::Span HostStore::set_aside(Bytes size) {
  const auto held = lock();
  // Otherwise every piece would be moved out of its way in vain.
  if (size > pool_.cap() - set_aside_bytes_) throw NoRoom(kUsedUp, size);
  admit(size);
  const os::Span host = acquire(size, For::kWrite);
  try {
    await_freed_memory();
  } catch (...) {
    pool_.release(host.data);
    throw;
  }
  set_aside_bytes_ += host.size;
  return host;
}

void HostStore::put_back(os::Span host) noexcept {
  const auto held = lock();
  pool_.release(host.data);
  set_aside_bytes_ -= host.size;
}

std::shared_ptr<Piece> HostStore::borrow(Client& client, Bytes size,
                                         const std::shared_ptr<PinnedPool>& lender) {
  os::Span host;
  try {
    host = lender->acquire(size, PinnedPool::Completions::kNotForeign);
  } catch (const BudgetError& error) {
    throw NoRoom(error.what(), size);
  }
  client.borrowed += size;
  const auto place = borrowed_.insert(
      borrowed_.end(),
      {.client = &client, .size = size, .host = host, .dependents = 1, .lender = lender});
  return std::make_shared<Piece>(shared_from_this(), place);
}

// A copy from a piece follows the one to it, and the earlier ones from it.
void HostStore::repay(Place place) noexcept {
  const DeviceEventPtr& last = place->copied.event ? place->copied.event : place->filled.event;
  place->lender->release(place->host.data, last ? std::make_shared<CopiesEnded>(last) : nullptr);
  place->client->borrowed -= place->size;
  borrowed_.erase(place);
}

os::Span HostStore::acquire(Bytes size, For purpose) {
  do {
    if (const std::optional<os::Span> host = pool_.try_acquire(size)) return *host;
  } while (reclaim(purpose));
  if (purpose != For::kFetch || overflow_.size() > 0) throw NoRoom(kUsedUp, size);
  overflow_ = Frames::fresh(size);
  return overflow_.span();
}

// Frees one piece's pinned memory, in the cheapest way that is left.
bool HostStore::reclaim(For purpose) {
  const auto idle = [](const Entry& entry) { return !entry.job || entry.job->done(); };
  auto place = std::ranges::find_if(
      in_host_, [&](const Entry& entry) { return entry.backing && idle(entry) && !entry.awaited; });
  if (place == in_host_.end()) {
    place = std::ranges::find_if(
        in_host_, [&](const Entry& entry) { return entry.dependents == 0 && idle(entry); });
  }
  try {
    if (place == in_host_.end() || place->dependents > 0) spill_ahead();
  } catch (const SpillError&) {
    // On a full disk, what is left of the staging room is kept for reading.
    if (purpose == For::kWrite) throw;
  }
  for (const bool awaited : {false, true}) {
    if (place != in_host_.end()) break;
    place = std::ranges::find_if(
        in_host_, [&](const Entry& entry) { return entry.backing && entry.awaited == awaited; });
  }
  if (place == in_host_.end()) return false;
  finish_job(place);
  leave_host(place);
  if (place->dead) elsewhere_.erase(place);
  return true;
}

// Keeps the staging room's worth on disk or on its way there, so that later requests seldom wait.
void HostStore::spill_ahead() {
  Bytes lacking = staging();
  for (const Entry& entry : in_host_) lacking -= entry.backing && !entry.awaited ? entry.size : 0;
  for (Entry& entry : in_host_) {
    if (lacking <= 0) return;
    if (entry.dependents > 0 && start_write(entry)) lacking -= entry.size;
  }
}

// Pageable memory comes before the disk. Spare copies make way in both.
std::unique_ptr<Backing> HostStore::new_backing(const Entry& entry) {
  const Bytes size = entry.size;
  if (!pageable_ && pool_.cap() < cap_) {
    pageable_.emplace(PoolOptions{.cap = cap_ - pool_.cap(), .alignment = os::page_size()},
                      nullptr);
  }
  if (pageable_) pageable_->raise_cap(cap_ - pool_.cap());
  const auto take = [&]() -> std::unique_ptr<Backing> {
    if (auto backing = pageable_ ? pageable_backing(*pageable_, size) : nullptr) return backing;
    const bool fits = file_ && (disk_cap_ == kUnlimited || file_->taken() + size <= disk_cap_);
    return fits ? SourceFile::backing(entry.source, disk_backing(io_, file_->reserve(size)))
                : nullptr;
  };
  std::unique_ptr<Backing> backing = take();
  for (std::list<Entry>* entries : {&in_host_, &elsewhere_}) {
    for (auto spare = entries->begin(); spare != entries->end() && !backing; ++spare) {
      if (spare->dependents > 0 || spare->job || !spare->backing) continue;
      spare->backing.reset();
      backing = take();
    }
  }
  return backing;
}

bool HostStore::start_write(Entry& entry) {
  if (!can_spill() || entry.lender || entry.backing || !(entry.filled.event || entry.reading)) {
    return false;
  }
  entry.backing = new_backing(entry);
  if (!entry.backing) return false;
  try {
    entry.job = writer_.submit([this, &backing = *entry.backing, host = entry.host,
                                filled = entry.filled.event, client = entry.client] {
      if (filled) filled->synchronize();
      count(written_, host.size, [&] { client->written += backing.write(host); });
    });
  } catch (...) {
    entry.backing.reset();
    throw;
  }
  has_spilled_ = true;
  entry.reading = false;
  return true;
}

void HostStore::start_read(Place place, For purpose) {
  // Even if nothing depends on it yet, making room must not take its backing.
  ++place->dependents;
  try {
    place->host = acquire(place->size, purpose);
  } catch (...) {
    --place->dependents;
    throw;
  }
  --place->dependents;
  in_host_.splice(in_host_.end(), elsewhere_, place);
  place->reading = place->awaited = true;
  awaited_ += place->size;
  try {
    place->job = reader_.submit(
        [this, &backing = *place->backing, host = place->host, earlier = copies_on_freed_memory()] {
          for (const DeviceEventPtr& event : earlier) event->synchronize();
          count(read_, host.size, [&] { backing.read(host); });
        });
  } catch (...) {
    leave_host(place);
    throw;
  }
}

// After a failure the bytes are where they were before the job.
void HostStore::finish_job(Place place) {
  const CompletionPtr job = std::move(place->job);
  try {
    if (job) job->wait();
  } catch (...) {
    if (place->dead) return;
    place->reading ? leave_host(place) : place->backing.reset();
    throw;
  }
}

// Whoever reuses or frees the entry's memory waits for its client's fences.
void HostStore::Entry::hand_over_fences() {
  const auto raise = [](Fence& fence, Fence to) {
    if (to.serial > fence.serial) fence = std::move(to);
  };
  raise(client->freed_filled, std::exchange(filled, {}));
  raise(client->freed_copied, std::exchange(copied, {}));
}

void HostStore::leave_host(Place place) {
  place->hand_over_fences();
  if (std::exchange(place->awaited, false)) awaited_ -= place->size;
  if (const os::Span host = std::exchange(place->host, {}); host.data == overflow_.span().data) {
    before_unmapping();
    overflow_ = Frames();
  } else {
    pool_.release(host.data);
  }
  elsewhere_.splice(elsewhere_.end(), in_host_, place);
}

// A running job may be waiting for the device, so it is left to end by itself.
void HostStore::forget(Place place) noexcept {
  if (place->lender) return repay(place);
  depend(*place, -place->dependents);
  place->dead = true;
  if (std::exchange(place->awaited, false)) awaited_ -= place->size;
  if (place->job && !place->job->cancel() && !place->job->done()) {
    place->hand_over_fences();  // since the store may end before it is reaped
    any_dead_ = true;
    return;
  }
  if (place->host.data != nullptr) leave_host(place);
  elsewhere_.erase(place);
}

// Every operator calls this, and another device may hold the lock while it waits for the disk.
void HostStore::reap() {
  if (!any_dead_) return;
  const auto held = lock();
  any_dead_ = false;
  for (auto next = in_host_.begin(); next != in_host_.end();) {
    if (const auto place = next++; place->dead) forget(place);
  }
}

void HostStore::count(Traffic& traffic, Bytes size, const std::function<void()>& work) {
  const auto unthrottled = [] { return now() - Throttle::waited_on_this_thread(); };
  const Seconds start = unthrottled();
  work();
  const std::lock_guard lock(traffic_mutex_);
  traffic.bytes += size;
  traffic.seconds += unthrottled() - start;
  ++traffic.transfers;
}

Traffic HostStore::written() const {
  const std::lock_guard lock(traffic_mutex_);
  return written_;
}

Traffic HostStore::read() const {
  const std::lock_guard lock(traffic_mutex_);
  return read_;
}

DeviceEventPtr Piece::fill(std::byte* from, Bytes size, const AtStart& at_start) {
  const auto held = store_->lock();
  Device& device = place_->client->device;
  for (const DeviceEventPtr& earlier : store_->copies_on_freed_memory()) {
    // The stream follows its own last copy anyway.
    if (earlier != place_->client->freed_filled.event) earlier->block(device.out_stream());
  }
  if (at_start) at_start();
  device.copy_to_host({.to = place_->host.data, .from = from, .size = size}, device.out_stream());
  place_->filled = {device.record_event(device.out_stream()), ++store_->last_serial_};
  return place_->filled.event;
}

void Piece::send_to_disk() {
  const auto held = store_->lock();
  try {
    store_->start_write(*place_);
  } catch (const SpillError&) {
    // It is reported if the pinned memory is ever needed.
  }
}

bool Piece::prefetch() noexcept {
  const auto held = store_->lock();
  try {
    if (place_->host.data == nullptr) {
      if (store_->awaited_ + place_->size > store_->staging()) return false;
      store_->start_read(place_, HostStore::For::kPrefetch);
    }
    if (!place_->reading || !place_->job) return true;
    if (!place_->job->done()) return false;
    store_->finish_job(place_);
    return true;
  } catch (const std::exception&) {
    return false;  // `fetch` tries again, and reports it
  }
}

void Piece::fetch() {
  const auto held = store_->lock();
  if (place_->host.data == nullptr) store_->start_read(place_, HostStore::For::kFetch);
  if (place_->reading) store_->finish_job(place_);
}

DeviceEventPtr Piece::copy(Bytes offset, std::byte* to, Bytes size, const AtStart& at_start) {
  const auto held = store_->lock();
  Device& device = place_->client->device;
  if (const DeviceEventPtr& filled = place_->filled.event) filled->block(device.in_stream());
  if (at_start) at_start();
  device.copy_from_host({.to = to, .from = place_->host.data + offset, .size = size},
                        device.in_stream());
  DeviceEventPtr end = device.record_event(device.in_stream());
  place_->copied = {end, ++store_->last_serial_};
  if (std::exchange(place_->awaited, false)) store_->awaited_ -= place_->size;
  if (place_->host.data == store_->overflow_.span().data) store_->leave_host(place_);
  return end;
}

}  // namespace ebbtide
