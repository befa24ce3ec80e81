#pragma once

#include "engine/steps/compiled_plan.h"
#include "os/work_queue.h"
#include "plan/planner.h"

namespace ebbtide {

// The threads that make plans. A sketch does not wait for a full plan that is under way.
struct Planners {
  WorkQueue full{"ebbtide-plan"};
  WorkQueue sketches{"ebbtide-sketch"};
  std::int64_t built = 0;  // without the sketches
};

// A plan that another thread may still be making.
class FuturePlan {
 public:
  FuturePlan(WorkQueue& planner, std::function<Trace()> trace, const Limits& limits, Effort effort,
             std::vector<Drop> hint = {});
  explicit FuturePlan(std::shared_ptr<const CompiledPlan> compiled);
  FuturePlan(const FuturePlan&) = delete;
  FuturePlan& operator=(const FuturePlan&) = delete;
  ~FuturePlan();

  // Null if it is not ready within `patience`.
  std::shared_ptr<const CompiledPlan> get(Seconds patience = 0) const;
  void wait() {
    if (made_) made_->wait();
  }
  bool pending() const { return made_ && !made_->done(); }
  // Moves it ahead of the plans that have not been started.
  void hurry(WorkQueue& planner);

 private:
  std::shared_ptr<std::shared_ptr<const CompiledPlan>> compiled_;
  std::stop_source stop_;
  std::function<void()> work_;
  CompletionPtr made_;
};

}  // namespace ebbtide
