#include "backends/device/verifier.h"

namespace ebbtide {

void Verifier::open() { checker_.open(context_.session->host.store()); }

ReplayChecker& Verifier::checker() {
  open();
  return checker_;
}

void Verifier::close() {
  checker_.close();
  note_mismatch();
}

void Verifier::before_drop(Storage& storage) {
  // An allocation that failed in here would be taken for one that a running kernel had swallowed.
  checker().note_original(context_.blocks.of(storage), storage.version->recipe->replay->info().kind,
                          /*may_allocate=*/context_.running_kernels == 0);
}

bool Verifier::check_replay(Operation& replay, Storage& dropped, Storage& result) {
  if (!dropped.deferred) {
    with_room(replay, [&] {
      checker().compare(context_.blocks.of(dropped), context_.blocks.of(result),
                        {.name = replay.info.name, .step = step()});
    });
  }
  if (!context_.on_standby()) return true;
  // Once the session is closed, there may be no later chance to report a mismatch.
  checker_.close();
  return !checker_.take_mismatch();
}

std::shared_ptr<Digest> Verifier::expect(Operation& operation, os::Span bytes) {
  std::shared_ptr<Digest> digest;
  with_room(operation, [&] { digest = checker().note_whole(bytes); });
  return digest;
}

void Verifier::confirm(Operation& operation, const std::shared_ptr<Digest>& expected,
                       std::byte* data, ReplayChecker::Claim claim) {
  with_room(operation, [&] {
    checker().compare(expected, data,
                      {.claim = claim, .name = operation.info.name, .step = step()});
  });
}

Hash Verifier::digest(Operation& operation, os::Span bytes) {
  const std::shared_ptr<Digest> digest = expect(operation, bytes);
  const DeviceEventPtr arrival = checker_.send_all();
  context_.engine.lock().unlocked([&] { arrival->synchronize(); });
  checker_.poll();
  return digest->value.value();  // NOLINT(bugprone-unchecked-optional-access): it has arrived
}

// The digest is of bytes that are in place, so the operation's pins must hold.
void Verifier::with_room(Operation& operation, const std::function<void()>& work) {
  const bool replay = std::exchange(operation.replay, true);
  std::exception_ptr failure;
  try {
    oom_.retry_on_oom(operation, work);
  } catch (...) {
    failure = std::current_exception();
  }
  operation.replay = replay;
  if (failure) std::rethrow_exception(failure);
}

void Verifier::collect() {
  checker_.send();
  checker_.poll();
  note_mismatch();
}

void Verifier::await_all() {
  if (const DeviceEventPtr arrival = checker_.send()) {
    context_.engine.lock().unlocked([&] {
      if (!arrival->reached()) arrival->synchronize();
    });
    checker_.poll();
  }
  note_mismatch();
}

void Verifier::note_mismatch() {
  const std::optional<ReplayChecker::Replayed> wrong = checker_.take_mismatch();
  if (!wrong) return;
  context_.engine.session().prover().note_unproved(wrong->name);
  context_.engine.fail_later(std::make_exception_ptr(wrong->error()));
}

}  // namespace ebbtide
