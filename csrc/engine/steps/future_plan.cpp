#include "engine/steps/future_plan.h"

#include "plan/budget_model.h"
#include "plan/interim.h"

namespace ebbtide {
namespace {

std::shared_ptr<const CompiledPlan> compile(const Trace& trace, Limits limits,
                                            const std::stop_token& stop, Effort effort,
                                            const std::vector<Drop>& hint) {
  limits.memory = limit_to_plan_for(limits.memory, TraceIndex(trace).peak());
  auto best =
      std::make_shared<CompiledPlan>(trace, make_plan(trace, limits, stop, effort, hint), limits);
  std::optional<Plan> interim = make_interim_plan(trace, limits, best->prediction, stop, effort);
  if (!interim) return best;
  return std::make_shared<CompiledPlan>(trace, std::move(*interim), limits,
                                        pinned_for(best->host_wanted));
}

}  // namespace

FuturePlan::FuturePlan(WorkQueue& planner, std::function<Trace()> trace, const Limits& limits,
                       Effort effort, std::vector<Drop> hint)
    : compiled_(std::make_shared<std::shared_ptr<const CompiledPlan>>()),
      work_([compiled = compiled_, stop = stop_.get_token(), trace = std::move(trace), limits,
             effort,
             hint = std::move(hint)] { *compiled = compile(trace(), limits, stop, effort, hint); }),
      made_(planner.submit(work_)) {}

FuturePlan::FuturePlan(std::shared_ptr<const CompiledPlan> compiled)
    : compiled_(std::make_shared<std::shared_ptr<const CompiledPlan>>(std::move(compiled))) {}

FuturePlan::~FuturePlan() {
  if (made_ && !made_->cancel()) stop_.request_stop();
}

std::shared_ptr<const CompiledPlan> FuturePlan::get(Seconds patience) const {
  if (patience > 0 && pending()) made_->wait_for(patience);
  return pending() ? nullptr : *compiled_;
}

void FuturePlan::hurry(WorkQueue& planner) {
  if (pending() && made_->cancel()) made_ = planner.submit(work_, WorkQueue::Urgency::kUrgent);
}

}  // namespace ebbtide
