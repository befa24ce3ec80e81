#include "plan/reservation_search.h"

#include <numeric>

#include "plan/swaps.h"

namespace ebbtide {
namespace {

// A plan that loses less than this share of the step is not worth more work.
constexpr double kNegligible = 0.003;
constexpr int kMostRepacings = 2;
constexpr double kHopedStall = 0.8;  // of the best plan's, since a better one stalls less

struct Settings {
  double speed = 0.95;            // the share of the link that is reserved
  double reserve = 1.0 / 128;     // of memory, for the inputs that replays call back early
  bool to_disk = false;           // whether the disk link is reserved too
  std::vector<Seconds> stalls{};  // expected before each operator
};

OpStartTimes pace_of(const TraceIndex& index, const Settings& settings) {
  OpStartTimes start_times = index.start;
  Seconds stalled = 0;
  for (std::size_t op = 1; op < start_times.size(); ++op) {
    if (op < settings.stalls.size()) stalled += settings.stalls[op];
    start_times[op] += stalled;
  }
  return start_times;
}

Limits assumed(Limits limits, const Settings& settings) {
  limits.machine.write_speed *= settings.speed;
  limits.machine.read_speed *= settings.speed;
  limits.machine.disk_write_speed *= limits.machine.disk_link().trust;
  limits.machine.disk_read_speed *= limits.machine.disk_link().trust;
  if (!settings.to_disk) limits.disk = std::min(limits.host, limits.disk);
  return limits;
}

std::vector<Swap> swaps_for(const Folded& step, const Limits& limits, const Settings& settings) {
  const std::vector<Gap> gaps = find_gaps(step.trace, step.index);
  const OpStartTimes start_times = pace_of(step.index, settings);
  const LinkReservation reservation =
      reserve_link(step.trace, step.index, gaps, assumed(limits, settings), start_times);
  return schedule_swaps(step.trace, step.index,
                        complete_swaps(step.trace, step.index, gaps, limits, reservation.gaps),
                        limits, start_times);
}

class BookingSearch {
 public:
  BookingSearch(BestPlan& best, const Replays& replays, const DropPlanner* drops,
                const DropPlanner::Style& style, const Limits& limits, const std::stop_token& stop)
      : best_(best),
        replays_(replays),
        drops_(drops),
        style_(style),
        limits_(limits),
        stop_(stop),
        plain_(replays.fold({})),
        gaps_(find_gaps(plain_.trace, plain_.index)),
        negligible_(kNegligible * plain_.index.start.back()) {}

  void run(Effort effort) {
    attempt(settings_);
    if (effort == Effort::kSketch) return;
    if (limits_.has_disk_behind_host()) vary(&Settings::to_disk, {true});
    for (int round = 0; round < kMostRepacings; ++round) {
      if (!repace()) break;
    }
    vary(&Settings::speed, {limits_.machine.trust, 1.0});
    vary(&Settings::reserve, {0.0, 1.0 / 32});
  }

 private:
  template <typename Value>
  void vary(Value Settings::*field, std::initializer_list<Value> values) {
    Settings next = settings_;
    const Value first = next.*field;
    for (const Value value : values) {
      next.*field = value;
      if (value != first) attempt(next);
    }
  }

  // Where stalls cannot be avoided, as when optimizer state streams, the link has that time too.
  // Returns whether booking it gave a better plan.
  bool repace() {
    if (done()) return false;
    const Plan& plan = best_.plan();
    Settings next = settings_;
    next.stalls = simulate_stalls(replays_.fold(plan.drops), plan.swaps, limits_);
    if (std::accumulate(next.stalls.begin(), next.stalls.end(), 0.0) < negligible_) return false;
    const BestPlan::Score before = best_.score();
    attempt(next);
    for (Seconds& stall : next.stalls) stall *= kHopedStall;
    attempt(next);
    return best_.score() < before;
  }

  bool done() const {
    return stop_.stop_requested() ||
           (best_.fits() && best_.score().seconds < plain_.index.start.back() + negligible_);
  }

  std::vector<Drop> choose_drops(const Settings& settings) const {
    if (drops_ == nullptr) return {};
    const LinkReservation dear =
        reserve_link(plain_.trace, plain_.index, gaps_, assumed(limits_, settings),
                     pace_of(plain_.index, settings), drops_->prices());
    const auto reserve = static_cast<Bytes>(settings.reserve * static_cast<double>(limits_.memory));
    return drops_->choose(limits_.memory - reserve, style_, dear);
  }

  void attempt(const Settings& settings) {
    if (done()) return;
    Plan plan{.drops = choose_drops(settings)};
    // Replays use storages too, so the swaps are reserved again.
    const Folded step = replays_.fold(plan.drops);
    plan.swaps = swaps_for(step, limits_, settings);
    const BestPlan::Score score = best_.score(plan, step);
    if (score < score_) {
      score_ = score;
      settings_ = settings;
    }
    best_.offer(std::move(plan), score);
  }

  BestPlan& best_;
  const Replays& replays_;
  const DropPlanner* drops_;
  const DropPlanner::Style style_;
  const Limits& limits_;
  const std::stop_token& stop_;
  const Folded plain_;
  const std::vector<Gap> gaps_;
  const Seconds negligible_;
  Settings settings_;  // of the best attempt, which need not be the best plan
  BestPlan::Score score_;
};

}  // namespace

std::vector<Swap> reserve_swaps(const Folded& step, const Limits& limits) {
  return swaps_for(step, limits, {});
}

void search_reservations(BestPlan& best, const Replays& replays, const DropPlanner* drops,
                         const DropPlanner::Style& style, const Limits& limits,
                         const std::stop_token& stop, Effort effort) {
  BookingSearch(best, replays, drops, style, limits, stop).run(effort);
}

}  // namespace ebbtide
