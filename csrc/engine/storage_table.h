#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <unordered_map>

#include "engine/stats.h"
#include "engine/steps/step_timeline.h"

namespace ebbtide {

// Every managed storage, the only code that changes their states, and the sums that the budget is
// checked against. It has no policy. Not thread-safe: the engine's lock covers it.
class StorageTable {
 public:
  // `size` is what the block takes of the top tier.
  Storage& add(Block& block, Bytes size, os::Span bytes, State state, std::int64_t born);
  void remove(Storage& storage);
  Storage* find(StorageId id) const;
  Storage* find(const std::byte* address);  // anywhere inside it
  bool overlaps(os::Span bytes);
  std::list<Storage>& all() { return list_; }
  const std::list<Storage>& all() const { return list_; }
  std::size_t count() const { return by_address_.size(); }

  // Counts operators, traced or not, to tell how long a storage has been idle.
  void tick() { ++clock_; }
  // Call where the sum is at its highest: in an operator, once it has allocated.
  void note_peak() { peak_ = std::max(peak_, sums_.resident - sums_.outside); }
  std::int64_t clock() const { return clock_; }

  void set_unmovable(Storage& storage, UnmovableReason unmovable);
  // Of a swapped storage that has no contents yet, and so takes no room below until it is loaded.
  void set_untouched(Storage& storage);
  // Of a swapped storage whose block has been given memory in the tier below.
  void note_in_place(Storage& storage);
  // Settles its transfer first.
  void expose(Storage& storage);

  // Transfers go to `tier` and are noted in the other two. None may be in flight.
  void connect(Tier& tier, Counters& counters, StepTimeline& timeline, Clock clock);
  // If one of these three throws, nothing has changed.
  void start_out(Storage& storage, Reason reason, Tier::Destination destination = {});
  void start_in(Storage& storage, Reason reason);
  // At once. The storage must have a version.
  void drop(Storage& storage, Reason reason, const std::function<void()>& free_bytes);
  // A dropped storage's block has its bytes again.
  void note_rebuilt(Storage& storage);
  // Its block has been given another place in the top tier.
  void note_moved(Storage& storage);
  // On the calling thread, past the tier. If that fails, the storage stays swapped.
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

  void finish_all() {
    finish_if([](const Storage&) { return true; });
  }

  // The error of the last write that a hint asked for, since the last call.
  std::exception_ptr take_failed_hint() { return std::exchange(failed_hint_, nullptr); }

  void count_stall(Seconds seconds) { counters_->stall_seconds += seconds; }
  // For a part that was read from the tier below.
  void count_streamed(Bytes size);
  void count_revoked_address() { ++counters_->revoked_addresses; }

  Bytes resident() const { return sums_.resident; }  // with the bytes in flight
  bool any_arriving() const { return !arriving_.empty(); }
  Bytes leaving() const { return sums_.leaving; }
  Bytes swapped() const { return sums_.swapped; }
  Bytes dropped() const { return sums_.dropped; }
  Bytes swapped_with_address_taken() const { return sums_.swapped_with_address_taken; }
  Bytes unmovable_bytes() const { return sums_.unmovable; }
  Bytes outside() const { return sums_.outside; }
  // The most that was resident since the last call, without the storages outside the session.
  Bytes take_peak() { return std::exchange(peak_, sums_.resident - sums_.outside); }
  bool idle() const { return leaving_.empty() && arriving_.empty(); }

  // Throws std::logic_error unless the sums, indexes and queues agree with the storages' states.
  void check_invariants() const;

 private:
  struct Sums {
    Bytes resident = 0;
    Bytes leaving = 0;
    Bytes swapped = 0;
    Bytes dropped = 0;
    Bytes swapped_with_address_taken = 0;
    Bytes unmovable = 0;
    Bytes outside = 0;

    void add(const Storage& storage, Bytes sign);
    bool operator==(const Sums&) const = default;
  };

  void note_request(Storage& storage, Activity activity, Reason reason);
  void note_done(const Storage& storage, Activity activity, Interval time);
  void transition(Storage& storage, State next);
  void count_stall_on(const Storage& storage, Seconds start, Seconds from);
  std::exception_ptr settle(Storage& storage, bool withdrawn);

  std::list<Storage> list_;
  std::map<const std::byte*, std::list<Storage>::iterator> by_address_;
  std::unordered_map<StorageId, Storage*> by_id_;
  std::uint64_t last_id_ = 0;
  std::int64_t clock_ = 0;
  std::deque<Storage*> leaving_;
  std::deque<Storage*> arriving_;
  Sums sums_;
  Bytes peak_ = 0;
  std::exception_ptr failed_hint_;
  Tier* tier_ = nullptr;
  Clock now_ = now;
  Counters* counters_ = nullptr;
  StepTimeline* timeline_ = nullptr;
};

}  // namespace ebbtide
