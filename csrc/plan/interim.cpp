#include "plan/interim.h"

namespace ebbtide {
namespace {

constexpr double kNegligibleShare = 0.1;  // of one step
// The share of a step for which the host is taken to be idle, and so free to pin.
constexpr double kIdleShare = 0.5;

}  // namespace

std::optional<Plan> make_interim_plan(const Trace& trace, const Limits& limits,
                                      const Prediction& best, const std::stop_token& stop,
                                      Effort effort) {
  const Seconds pinning =
      static_cast<double>(best.host_peak - limits.pinned) / limits.machine.pin_speed;
  if (pinning < kNegligibleShare * best.seconds) return std::nullopt;

  Limits smaller = limits;
  smaller.disk = smaller.host = limits.pinned / 20 * 19;  // pieces do not fill their slabs
  Plan plan = make_plan(trace, smaller, stop, effort);
  const Prediction interim =
      simulate(Replays(trace, limits.machine).fold(plan.drops), plan.swaps, smaller);
  // What it loses in each step falls to nothing as the pinning goes on.
  const double steps = pinning / (kIdleShare * interim.seconds);
  const Seconds lost = (steps + 1) / 2 * (interim.seconds - best.seconds);
  if (interim.peak > limits.memory || lost > pinning) return std::nullopt;
  return plan;
}

}  // namespace ebbtide
