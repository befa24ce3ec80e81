#pragma once

#include "engine/engine_session.h"
#include "engine/hints/backward_prefetch_queue.h"

namespace ebbtide {

// Carries out the manual controls' hints, through the current session's Evictor. A storage that is
// to be swapped leaves as soon as only its hints hold it, or else once it has been idle for a
// while. It comes back when the prefetch queue calls for it. Not thread-safe: the engine's lock
// covers it.
class ManualSwapper {
 public:
  explicit ManualSwapper(StorageTable& storages) : storages_(storages) {}

  // Hints outlive sessions. Under a placeholder, nothing moves.
  void connect(EngineSession& session) { session_ = &session; }
  bool empty() const { return hinted_.empty() && ended_.empty(); }
  bool has(const Storage& storage) const { return hinted_.contains(storage.id()); }

  // Whether one has been given, or a backward pass has run among them, since the last call.
  bool take_activity() { return std::exchange(active_, false); }

  HintId add(Storage& storage, const SwapHint& hint);
  void remove(HintId hint);
  void forget(const Storage& storage);  // it is about to be removed
  // Its nodes are those in [first, last].
  void end_region(RegionId region, NodeNumber first, NodeNumber last);
  // Whether the storage is certain to be as it was when the hint was given.
  bool unchanged(HintId hint) const;
  // The storages that have lost their last hint since the last call.
  std::vector<EndedHints> take_ended() { return std::exchange(ended_, {}); }
  // Why a storage that should have left has stayed, if one has since the last call.
  std::exception_ptr take_failure();

  void before(const Operation& operation) noexcept;  // once its own loads have started
  void after(const Operation& operation) noexcept;
  void reach(NodeNumber node) noexcept;
  // The program has stopped running operators.
  void rest() noexcept { send_due(Urge::kAll); }
  void call_at(NodeNumber first, NodeNumber last, NodeNumber when) {
    prefetch_queue_.call_at(first, last, when);
  }
  enum class Command { kLaunchOffload, kWaitOffload, kLaunchLoad, kWaitLoad, kAbort };
  void command(GroupId group, Command command);

 private:
  // Smaller storages may be packed, and a pack leaves once it is this large.
  static constexpr Bytes kPack = 32 * kMiB;

  // A storage with hints.
  struct HintedStorage {
    Storage* storage = nullptr;
    std::map<SavePolicy, std::set<HintId>> hints{};  // no set is empty
    HintId lapsing = HintId::kNone;                  // the last that was given
    int references = 0;
    int even_if_shared = 0;  // of its hints to swap
    bool pooled = false;     // by any hint that it has had
    RegionId region{};       // these two are its newest hint's to swap
    GroupId group = GroupId::kNone;
    bool launched = false;  // its group is
    int calls = 0;          // by the prefetch queue
    bool sent = false;      // and not used since
    std::int64_t idle_since = 0;
    std::int64_t patience = 0;
    std::shared_ptr<std::vector<StorageId>> pack{};  // those that left with it

    bool may_leave() const {
      return storage->policy == SavePolicy::kSwap && calls == 0 &&
             (group == GroupId::kNone || launched);
    }
  };
  struct Entry {
    StorageId storage;
    SwapHint hint;
    std::int64_t writes = 0;  // the storage's, when it was given
    bool called = false;
  };
  struct Region {
    Bytes bytes = 0;
    std::vector<HintId> for_replay{};
  };
  enum class Urge {
    kNone,
    kPacks,   // small ones wait no longer for company
    kLaunch,  // nor does anything wait for room in flight
    kAll,     // nor for others to be done with it
  };

  HintedStorage* find_hinted(StorageId storage);
  void count(HintedStorage& hinted, HintId id, const SwapHint& hint, int change);
  void erase(HintId hint, bool aborted);
  void apply(const BackwardPrefetchQueue::Change& change);

  bool is_ready(const HintedStorage& hinted, Urge urge) const;
  void unpark();
  void send_due(Urge urge, GroupId only = GroupId::kNone) noexcept;
  void send(std::span<HintedStorage* const> group, bool throttled);
  void fetch(HintedStorage& hinted, bool manual);
  Bytes window() const;

  StorageTable& storages_;
  EngineSession* session_ = nullptr;
  BackwardPrefetchQueue prefetch_queue_;
  std::unordered_map<HintId, Entry> entries_;
  std::unordered_map<StorageId, HintedStorage> hinted_;
  std::unordered_map<RegionId, Region> open_;
  std::set<StorageId> due_;  // resident, and may have to leave
  // Likewise, but others have long held them, so they are looked at less often.
  std::vector<StorageId> parked_;
  std::int64_t unparked_at_ = 0;
  std::vector<EndedHints> ended_;
  std::exception_ptr failure_;
  std::uint64_t last_id_ = 0;
  std::int64_t clock_ = 0;  // in operators
  std::int64_t patience_ = 0;
  std::int64_t pack_since_ = 0;
  Bytes last_region_bytes_ = 0;
  bool backward_ = false;
  bool active_ = false;
};

}  // namespace ebbtide
