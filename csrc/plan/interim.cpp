#include "plan/interim.h"

#include "plan/budget_model.h"

namespace ebbtide {
namespace {

constexpr double kNegligibleShare = 0.1;  // of one step
// The share of a step for which the host is taken to be idle, and so free to pin.
constexpr double kIdleShare = 0.5;
constexpr Bytes kMostTries = 6;

}  // namespace

std::optional<Plan> make_interim_plan(const Trace& trace, const Limits& limits,
                                      const Prediction& best, const std::stop_token& stop,
                                      Effort effort) {
  const auto pinning = [&](Bytes from) {
    return static_cast<double>(pinned_for(best.host_peak) - from) / limits.machine.pin_speed;
  };
  // Where nothing fits in what is pinned, it takes as little more as it can.
  for (Bytes host = limits.pinned;
       pinning(host) > kNegligibleShare * best.seconds && !stop.stop_requested();
       host += std::max(host / 2, best.host_peak / kMostTries)) {
    Limits smaller = limits;
    smaller.disk = smaller.host = copies_in(host);
    Plan plan = make_plan(trace, smaller, stop, effort);
    const Prediction interim =
        simulate(Replays(trace, limits.machine).fold(plan.drops), plan.swaps, smaller);
    if (interim.peak > limits.memory + drift(limits.memory)) continue;
    // What it loses in each step falls to nothing as the pinning goes on.
    const double steps = pinning(host) / (kIdleShare * interim.seconds);
    if ((steps + 1) / 2 * (interim.seconds - best.seconds) < pinning(host)) return plan;
  }
  return std::nullopt;
}

}  // namespace ebbtide
