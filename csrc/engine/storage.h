#pragma once

#include <array>
#include <memory>

#include "base/completion.h"
#include "os/os.h"
#include "trace/trace.h"

namespace ebbtide {

// A storage's bytes, wherever they are. The back end owns it, and knows its concrete type.
class Block {
 public:
  // Whether it is resident, and an eviction would need no write.
  virtual bool has_clean_copy() const = 0;
  // From now on it may change unseen at any time, so it is written at every eviction.
  virtual void expose() noexcept = 0;
  virtual bool exposed() const = 0;

 protected:
  ~Block() = default;
};

// The framework's object for a storage. Called under the engine's lock.
class Owner {
 public:
  virtual ~Owner() = default;

  virtual void* handle() const = 0;
  // While it is watched, the back end is told before anyone takes the storage's address.
  virtual void set_watched(bool watched) = 0;
  // Whether the program holds its address, as a NumPy array does, and so may pass that to a system
  // call on any thread.
  virtual bool has_external_view() const { return false; }
  // Whether `set_watched` works on it.
  virtual bool watchable() const = 0;
  // False once the storage has begun to die, or its memory was moved to another.
  virtual bool attached() const { return true; }
  // The tensors and others that refer to it.
  virtual std::int64_t holders() const { return kUnlimited; }
  // Where a block has no lasting address, the framework must be told when it comes and goes.
  virtual void set_resident(bool /*resident*/) {}
};

struct Version;
class PinnedPool;

// Why a storage moves.
enum class Reason { kPlan, kAhead, kRescue, kDemand, kHint };

// How a manual control wants a storage to leave. A tier heeds what means something to it.
struct Route {
  std::shared_ptr<PinnedPool> pool{};  // holds it, in place of the tier's own memory
  bool packed = false;                 // it may wait for others, to share their copy
};

//             drop               start_out            done
//   kDropped <------> kResident ----------> kLeaving ------> kSwapped
//            refill       ^                                     |
//                         +---------------- kArriving <---------+
//                                done                  start_in
//
// A transfer that is withdrawn or fails leads back to where it started. In every state but
// kSwapped and kDropped the bytes count against the budget.
enum class State { kResident, kLeaving, kSwapped, kArriving, kDropped };

// Why a storage must stay where it is.
enum class UnmovableReason {
  kNone,
  kUnclaimed,   // not seen as a tensor yet: it may be a kernel's raw buffer
  kKept,        // by the user
  kCollective,  // used from other threads after its operator returns
  kOutside,     // the session counts only its own storages
  kSmall,       // under the session's least size
  kMapped,      // in the spill file, where operators use it through its mapping
  kBelow,       // in the tier below, but for the operator that uses it
  kInPlace,     // in the tier below for good, where kernels use it. Its size counts as 0
};

// The dtype and shape of a tensor that fills a storage. Only the framework reads them.
struct TensorForm {
  static constexpr int kMostDimensions = 6;

  std::int8_t dtype = -1;
  std::int8_t rank = 0;
  std::array<std::int64_t, kMostDimensions> sizes{};

  bool known() const { return dtype >= 0; }
};

struct Storage {
  StorageFacts facts;
  os::Span bytes;           // as the framework sees them; the block may differ at the edges
  bool addressable = true;  // false if `bytes.data` is only a name
  Block* block = nullptr;
  std::unique_ptr<Owner> owner;
  State state = State::kResident;
  CompletionPtr transfer;         // while leaving or arriving
  Reason reason = Reason::kPlan;  // for that transfer
  Seconds asked = 0;              // for it, on the tier's clock
  UnmovableReason unmovable = UnmovableReason::kUnclaimed;
  bool address_taken = false;     // by code outside an operator, as far as is known
  bool untouched = false;         // it was born swapped, and has no contents
  bool deferred = false;          // it was born dropped, and has not been built
  std::uint64_t deferred_in = 0;  // that step's serial number
  bool feeds_rows = false;  // it is a leaf of a chain, and stays in the trace while it is retained
  bool oversized = false;   // it is kMapped only because the budget cannot hold it
  int pins = 0;             // operators that are using it
  int held = 0;             // loans of its address to code that no hook sees
  int awaited = 0;          // operators that will, but have unpinned it while they wait
  std::int64_t last_use = 0;
  std::shared_ptr<Version> version;  // if a recipe made or read these bytes
  std::weak_ptr<Version> snapshot;   // the last copy that was made for recipes to read
  Bytes unrecorded = 0;     // results of this step that went without a recipe for lack of one
  bool activation = false;  // part of an autograd graph
  bool retained = false;    // it belongs to no tensor: only replays need it
  bool checkpoint = false;  // its tensor has died; see Checkpoints
  bool counted = true;      // by a session that counts only its own
  bool small = false;       // for the current session
  std::int64_t writes = 0;  // by operators, since it was made
  int writers = 0;          // operators that have begun to write it, and not ended
  SavePolicy policy = SavePolicy::kNone;  // these two sum up its hints
  Route route;
  TensorForm form;

  StorageId id() const { return facts.id; }
  Bytes size() const { return facts.size; }
  bool in_use() const { return pins > 0 || held > 0 || awaited > 0; }
  bool movable() const {
    return unmovable == UnmovableReason::kNone && pins == 0 && held == 0 &&
           (!owner || owner->attached());
  }
  void pin() {
    // On a device, another thread that takes the address meanwhile needs a loan.
    if (pins++ == 0 && owner && addressable) owner->set_watched(false);
  }
  void unpin() {
    if (--pins == 0 && owner) owner->set_watched(true);
  }
  // Such a storage is write-protected while it moves, which would fail a system call on it. So it
  // moves only while the program is paused.
  bool has_external_view() const { return owner && owner->has_external_view(); }
  // Whether every change to it is seen beforehand.
  bool watched() const {
    if (checkpoint) return true;
    return !address_taken && held == 0 && !block->exposed() && owner && owner->watchable() &&
           !has_external_view();
  }
  UnmovableReason usual_unmovable() const {
    if (retained) return UnmovableReason::kNone;
    if (!counted) return UnmovableReason::kOutside;
    return small ? UnmovableReason::kSmall : UnmovableReason::kNone;
  }
  // Whether only the session's options decide if it moves.
  bool is_ordinary() const {
    return unmovable == UnmovableReason::kNone || unmovable == UnmovableReason::kOutside ||
           unmovable == UnmovableReason::kSmall;
  }
  bool must_load() const {
    return state == State::kSwapped && unmovable != UnmovableReason::kMapped;
  }
  bool can_start_load() const { return must_load() && !has_external_view(); }
  bool traced() const {
    return unmovable == UnmovableReason::kNone && !deferred && (!retained || feeds_rows);
  }
  bool away() const { return state == State::kSwapped || state == State::kLeaving; }
  bool takes_memory() const { return state != State::kSwapped && state != State::kDropped; }
};

}  // namespace ebbtide
