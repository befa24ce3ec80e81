#include "backends/device/oom_handler.h"

#include "base/log.h"
#include "engine/refusal.h"

namespace ebbtide {

void OomHandler::retry_on_oom(Operation& operation, const std::function<void()>& work, Need need) {
  bool grows = false;
  for (Progress progress;; ++progress.attempts) {
    try {
      return grows ? grow_for(work) : work();
    } catch (const NoRoom& error) {
      if (error.is_foreign_to(&context_.device)) throw;
      ++failures_seen;
      if (!context_.engine.has_session()) throw;
      log_debug(operation.info.name, " is out of memory: ", error.what());
      if (grows) {
        context_.budget().grow_to(context_.budget().most());
        context_.cap_allocator(context_.budget().total());
      }
      if (!grows && evict_more(operation, progress, error.requested())) continue;
      // The outer kernel is retried instead, which first frees its temporaries.
      if (operation.in_kernel && operation.info.builtin) throw;
      grows = need == Need::kRequired && may_grow_for(operation);
      if (!grows) throw out_of_memory(operation, error.requested());
    }
  }
}

bool OomHandler::may_grow_for(const Operation& operation) const {
  return context_.budget().can_grow() && operation.bound && !operation.tentative;
}

void OomHandler::grow_for(const std::function<void()>& work) {
  const std::shared_ptr<DeviceSession> session = context_.session;
  ++lifts_;
  std::exception_ptr failure;
  try {
    context_.cap_allocator(session->budget.most());
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  session->budget.grow_to_reserved();
  if (--lifts_ == 0) context_.cap_allocator(context_.budget().total());
  if (failure) std::rethrow_exception(failure);
}

bool OomHandler::evict_more(Operation& operation, Progress& progress, Bytes requested) {
  const StorageTable& storages = context_.storages();
  Evictor& evictor = context_.engine.evictor();
  context_.budget().measure_fully();
  constexpr int kAttemptsForSmall = 3;
  if (progress.for_small < kAttemptsForSmall &&
      make_room_for_small(requested, progress.for_small++)) {
    --progress.attempts;
    return true;
  }
  const Bytes before = storages.resident();
  // The bytes in flight may be enough. After that, each attempt frees twice as much as the last.
  const bool pending = storages.leaving() > 0;
  const Bytes least = std::max({requested, context_.budget().ceiling() / 64, Engine::kSmallest});
  eviction_failure_ = evictor.shed(pending ? 0 : least << std::min(progress.attempts, 8));
  const bool revoked =
      storages.resident() == before && progress.attempts > 0 && loans_.revoke(requested);
  if (revoked) eviction_failure_ = evictor.shed(storages.resident());
  defragmenter_.doubt();
  defragmenter_.make_hole(std::max(requested, operation.peak_allocated));
  if (storages.resident() < before || progress.attempts == 0 || revoked) return true;

  if (!std::exchange(progress.moved_arguments, true) &&
      defragmenter_.make_hole_among_arguments(operation, requested)) {
    return true;
  }
  if (operation.in_kernel || operation.replay || std::exchange(progress.compacted, true)) {
    return false;
  }
  // Its own arguments may each be holding a large segment.
  const LiftedPins lifted(storages, operation);
  defragmenter_.dissolve();
  return true;
}

bool OomHandler::make_room_for_small(Bytes requested, int attempts) try {
  return defragmenter_.make_room_for_small(requested, attempts);
} catch (const NoRoom&) {
  ++failures_seen;  // or it would be taken for one that a running kernel had swallowed
  return false;
}

BudgetError OomHandler::out_of_memory(Operation& operation, Bytes requested) {
  // A disk that fails is the better explanation.
  if (eviction_failure_) std::rethrow_exception(std::exchange(eviction_failure_, nullptr));
  operation.peak_allocated = std::max(operation.peak_allocated, requested);
  return refusal_of(context_.engine.session(), operation, false);
}

}  // namespace ebbtide
