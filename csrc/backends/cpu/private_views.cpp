#include "backends/cpu/private_views.h"

namespace ebbtide {
namespace {

bool is_used_through_view(const Storage& storage) {
  return storage.state == State::kSwapped && storage.block->exposed();
}

}  // namespace

void PrivateViews::check() {
  constexpr Bytes kSuspiciousGrowth = 8 * kMiB;
  if (stopped_ || (sharing_ && !sharing_->done())) return;
  const Bytes overhead = context_.budget().overhead();
  lowest_overhead_ = std::min(lowest_overhead_, overhead);
  SpillFile* file = context_.session->disk.file().get();
  const bool fork_ended = file != nullptr && file->take_end_of_fork();
  if (!fork_ended && overhead - lowest_overhead_ < kSuspiciousGrowth) return;
  lowest_overhead_ = overhead;

  const auto is_private = [&](const Storage& storage) {
    return is_used_through_view(storage) && context_.pages.block_of(storage).view_is_private();
  };
  if (std::ranges::none_of(context_.storages().all(), is_private)) return;
  if (!worker_) worker_ = std::make_unique<WorkQueue>("ebbtide-views");
  sharing_ = worker_->submit([this] { share(); });
}

void PrivateViews::join() {
  std::unique_ptr<WorkQueue> worker = std::move(worker_);
  context_.engine.lock().unlocked([&] { worker.reset(); });
}

void PrivateViews::share() {
  constexpr Seconds kPatience = 0.25;
  const auto is_due = [&](const Storage& storage) {
    return is_used_through_view(storage) && context_.pages.block_of(storage).can_share_view();
  };
  const std::lock_guard held(context_.engine.lock());
  if (std::ranges::none_of(context_.storages().all(), is_due)) return;
  const std::unique_ptr<Pause> pause = context_.engine.ops().pause_program(kPatience);
  for (const Storage& storage : context_.storages().all()) {
    if (is_due(storage) && !pause->may_fill(storage.bytes)) {
      context_.pages.block_of(storage).share_view();
    }
  }
  context_.budget().measure();
  lowest_overhead_ = context_.budget().overhead();
}

}  // namespace ebbtide
