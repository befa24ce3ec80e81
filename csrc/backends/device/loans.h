#pragma once

#include <deque>
#include <list>
#include <map>

#include "backends/device/device_context.h"

namespace ebbtide {

// A thread, or anything else that takes addresses.
enum class Borrower : std::uintptr_t {};

// The storages whose addresses are in the hands of code that no hook sees, the oldest first.
//
// A lent storage does not move, and may be written at any time. A loan ends with the step, or is
// revoked when nothing else can make room. A borrower's newest loans are protected from both until
// it runs an operator, since they may be for a kernel that it has yet to launch.
//
// Not thread-safe: the engine's lock covers it.
class Loans {
 public:
  enum class Kind {
    kArgument,  // protected for as long as it is among the borrower's last kArguments
    kSingle,    // protected until the borrower's next loan
  };
  static constexpr std::size_t kArguments = 8;

  struct Request {
    Borrower borrower;
    Kind kind;
  };

  explicit Loans(DeviceContext& context) : context_(context) {}

  // Call first, before room is made for the storage. Returns true if the borrower still has a
  // protected loan of it, so that `add` is not needed.
  bool renew(Storage& storage, Request request);
  // The storage must be resident, and used as a written operand. A `brief` loan is one that no step
  // will end.
  void add(Storage& storage, Request request, bool brief);

  // The framework stops watching a storage whenever it has reported an access.
  void watch_again(Borrower borrower);
  void unprotect(Borrower borrower);
  // Unprotects its loans, and ends the brief ones.
  void end_brief(Borrower borrower);
  // At the step's end.
  void end_unprotected();
  // Makes at least `size` bytes movable again, as far as it can. Returns whether it ended a loan.
  bool revoke(Bytes size = 0);
  // Before the storage is removed.
  void forget(const Storage& storage);

 private:
  struct Loan {
    Storage* storage;
    Borrower borrower;
    StreamId stream;  // on which the borrower is taken to use it
    bool brief;
    std::uint64_t serial;
  };
  using Position = std::list<Loan>::iterator;

  // What a borrower has taken since its last operator.
  struct Recent {
    std::deque<StorageId> arguments;
    StorageId last = StorageId::kNone;
    std::vector<StorageId> brief;
    std::uint64_t first_serial = UINT64_MAX;
  };

  void renew_or_insert(Storage& storage, Request request, bool brief);
  bool end_oldest(Bytes size, Bytes ahead);
  bool is_protected(StorageId storage, Borrower borrower) const;
  bool is_recent(const Loan& loan) const;
  Position end(Position loan);

  DeviceContext& context_;
  bool revoked_in_step_ = false;
  std::list<Loan> by_age_;
  std::map<std::pair<StorageId, Borrower>, Position> positions_;
  std::map<Borrower, Recent> recent_;
  std::uint64_t last_serial_ = 0;
};

}  // namespace ebbtide
