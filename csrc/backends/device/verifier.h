#pragma once

#include "backends/device/oom_handler.h"
#include "backends/device/replay_checker.h"

namespace ebbtide {

// Runs a device's ReplayChecker for the engine: it finds room for the digests, collects the
// results, and turns a mismatch into an error that the program gets.
//
// Not thread-safe: the engine's lock covers it.
class Verifier {
 public:
  Verifier(DeviceContext& context, OomHandler& oom) : context_(context), oom_(oom) {}

  // These take the checker's memory if need be, and throw NoRoom or SpillError.
  void open();
  ReplayChecker& checker();
  // The one that is under way, from 1.
  std::int64_t step() const { return context_.engine.session().ended_steps() + 1; }
  // Makes the outstanding comparisons, and gives the checker's memory back.
  void close();

  void before_drop(Storage& storage);
  // Returns false if the result is known to differ from the dropped original. Usually that shows
  // only later.
  bool check_replay(Operation& replay, Storage& dropped, Storage& result);

  // For a chain's sample: `expect` notes some bytes, and `confirm` compares others with them later,
  // as a replay's are. They are as for ReplayChecker::note_whole.
  std::shared_ptr<Digest> expect(Operation& operation, os::Span bytes);
  void confirm(Operation& operation, const std::shared_ptr<Digest>& expected, std::byte* data,
               ReplayChecker::Claim claim = ReplayChecker::Claim::kSameInBlocks);
  // For a proof. It waits for the device, without the lock.
  Hash digest(Operation& operation, os::Span bytes);

  // After any of these, a later operator throws if a comparison has failed.
  // Sends the digests so far to the host, and compares those that have arrived.
  void collect();
  // Also waits for the rest, without the lock.
  void await_all();
  void note_mismatch();

 private:
  // Retries `work` if a digest finds no room.
  void with_room(Operation& operation, const std::function<void()>& work);

  DeviceContext& context_;
  OomHandler& oom_;
  ReplayChecker checker_{context_.device};
};

}  // namespace ebbtide
