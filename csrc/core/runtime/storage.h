#pragma once

#include <memory>

#include "trace/trace.h"
#include "transfer/link.h"

namespace ebbtide {

// The framework's object for a storage. Called under the runtime's lock.
class Owner {
 public:
  virtual ~Owner() = default;

  virtual const void* identity() const = 0;
  // While watched, taking the storage's address calls Runtime::expose first.
  virtual void set_watched(bool watched) = 0;
  // Whether it was lent as a buffer, which any system call might fill.
  virtual bool lent() const = 0;
};

//              start_out            done
//   kResident ----------> kLeaving ------> kSwapped
//       ^                                     |
//       +---------------- kArriving <---------+
//              done                  start_in
//
// A transfer that is withdrawn or fails leads back to where it started. In every state but
// kSwapped the bytes count against the budget.
enum class State { kResident, kLeaving, kSwapped, kArriving };

// Why a storage must stay where it is.
enum class Anchor {
  kNone,
  kUnclaimed,   // not seen as a tensor yet: it may be a kernel's raw buffer
  kKept,        // by the user
  kCollective,  // used from other threads after its operator returns
};

struct Storage {
  StorageFacts facts;
  os::Span bytes;  // as the framework sees them; the block may differ at the edges
  std::unique_ptr<Block> block;
  std::unique_ptr<Owner> owner;
  State state = State::kResident;
  EventPtr transfer;  // while leaving or arriving
  Anchor anchor = Anchor::kUnclaimed;
  bool address_taken = false;  // by code outside an operator, as far as is known
  int pins = 0;                // operators that are using it
  std::int64_t last_use = 0;

  StorageId id() const { return facts.id; }
  Bytes size() const { return facts.size; }
  bool movable() const { return anchor == Anchor::kNone && pins == 0; }
  void pin() {
    if (pins++ == 0 && owner) owner->set_watched(false);
  }
  void unpin() {
    if (--pins == 0 && owner) owner->set_watched(true);
  }
  bool lent() const { return owner && owner->lent(); }
};

}  // namespace ebbtide
