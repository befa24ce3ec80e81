#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <unordered_map>

#include "engine/stats.h"
#include "engine/storage.h"

namespace ebbtide {

// Every managed storage, the only code that changes their states, and the sums that the budget is
// checked against. It has no policy. Not thread-safe: the runtime's lock covers it.
class StorageTable {
 public:
  Storage& add(std::unique_ptr<Block> block, os::Span bytes, State state, std::int64_t born);
  void remove(Storage& storage);
  Storage* find(StorageId id) const;
  Storage* find(const std::byte* address);  // anywhere inside it
  bool overlaps(os::Span bytes);
  std::list<Storage>& all() { return list_; }
  std::size_t count() const { return by_address_.size(); }

  // Counts operators, traced or not, to tell how long a storage has been idle.
  void tick() { ++clock_; }
  // Call where the sum is at its highest: in an operator, once it has allocated.
  void note_peak() { peak_ = std::max(peak_, resident_ - outside_); }
  std::int64_t clock() const { return clock_; }

  void set_unmovable(Storage& storage, UnmovableReason unmovable);
  // Of a swapped storage that has no contents yet, and so takes no room below until it is loaded.
  void set_untouched(Storage& storage);
  // Settles its transfer first.
  void expose(Storage& storage);

  // Moves go over `link` and are noted in the other two. Nothing may be in flight.
  void connect(Link* link, Counters* counters, StepTimeline* timeline);
  void disconnect() { connect(nullptr, nullptr, nullptr); }
  // If one of these three throws, nothing has changed.
  void start_out(Storage& storage, Reason reason, bool to_disk = false);
  void start_out_by_route(Storage& storage, Reason reason, Bytes pack);
  void start_in(Storage& storage, Reason reason);
  // It sees each storage that is about to be dropped, and may throw to prevent that.
  void before_dropping(std::function<void(Storage&)> observer) { observer_ = std::move(observer); }
  // At once. The storage must have a version.
  void drop(Storage& storage, Reason reason);
  // The donor is left without pages, to be removed.
  void refill(Storage& dropped, Storage& donor);
  // Its block has been given another place in the top tier.
  void note_moved(Storage& storage);
  // On the calling thread, with no link. If that fails, the storage stays swapped.
  void load_with(Storage& storage, const std::function<void()>& load);
  // Each of these leaves the storage resident or swapped, and returns its transfer's error.
  std::exception_ptr finish(Storage& storage);
  std::exception_ptr interrupt(Storage& storage);  // withdraws the transfer, or cuts it short
  std::exception_ptr finish_oldest_write();
  void interrupt_all();
  // Whether finishing the transfer would now be quick. They wait up to `patience` for that.
  bool await(Storage& storage, Seconds patience);
  bool await_oldest_write(Seconds patience) { return await(*leaving_.front(), patience); }

  // Settles the transfers that have ended, without waiting. Returns a failed write's error.
  std::exception_ptr reap();
  template <typename Predicate>
  void finish_if(Predicate predicate) {
    for (std::deque<Storage*>* queue : {&leaving_, &arriving_}) {
      for (std::size_t i = queue->size(); i-- > 0;) {
        if (predicate(*(*queue)[i])) finish(*(*queue)[i]);
      }
    }
  }

  // The error of the last write that failed a wish to swap, since the last call.
  std::exception_ptr take_failed_hint() { return std::exchange(failed_hint_, nullptr); }

  void count_stall(Seconds seconds) { counters_->stall_seconds += seconds; }
  void count_revoked_address() { ++counters_->revoked_addresses; }

  Bytes resident() const { return resident_; }  // with the bytes in flight
  Bytes leaving() const { return leaving_bytes_; }
  Bytes swapped() const { return swapped_; }
  Bytes dropped() const { return dropped_; }
  Bytes swapped_with_address_taken() const { return swapped_with_address_taken_; }
  Bytes unmovable_bytes() const { return unmovable_; }
  Bytes outside() const { return outside_; }
  // The most that was resident since the last call, without the storages outside the session.
  Bytes take_peak() { return std::exchange(peak_, resident_ - outside_); }
  bool idle() const { return leaving_.empty() && arriving_.empty(); }

 private:
  void note_leaving(Storage& storage, Reason reason);
  void note_request(Storage& storage, Activity activity, Reason reason);
  void note_done(const Storage& storage, Activity activity, Interval time);
  void transition(Storage& storage, State next);
  void tally(const Storage& storage, Bytes sign);
  void count_stall_on(const Storage& storage, Seconds start, Seconds from);
  std::exception_ptr settle(Storage& storage, bool withdrawn);

  std::list<Storage> list_;
  std::map<const std::byte*, std::list<Storage>::iterator> by_address_;
  std::unordered_map<StorageId, Storage*> by_id_;
  std::uint64_t last_id_ = 0;
  std::int64_t clock_ = 0;
  std::deque<Storage*> leaving_;
  std::deque<Storage*> arriving_;
  Bytes resident_ = 0;
  Bytes leaving_bytes_ = 0;
  Bytes swapped_ = 0;
  Bytes dropped_ = 0;
  Bytes swapped_with_address_taken_ = 0;
  Bytes unmovable_ = 0;
  Bytes outside_ = 0;
  Bytes peak_ = 0;
  std::exception_ptr failed_hint_;
  std::function<void(Storage&)> observer_;
  Link* link_ = nullptr;
  Counters* counters_ = nullptr;
  StepTimeline* timeline_ = nullptr;
};

}  // namespace ebbtide
