#include "plan/link_reservation.h"

#include <array>
#include <cmath>
#include <numeric>

#include "plan/copies.h"
#include "plan/link_timeline.h"
#include "plan/profile.h"

namespace ebbtide {
namespace {

// Demand is lowered in this many stages, so that the highest peaks are served first.
constexpr int kStages = 4;

class Booker {
 public:
  Booker(const Trace& trace, const TraceIndex& index, const std::vector<Gap>& gaps,
         const Limits& limits, const OpStartTimes& start_times)
      : trace_(trace),
        gaps_(gaps),
        limits_(limits),
        start_times_(start_times),
        period_(start_times.back()),
        copies_(trace, gaps),
        homes_(copies_.all.size()),
        resident_(index.demand),
        top_link_(limits.machine,
                  limits.has_disk_behind_host() ? limits.host - limits.staging() : limits.disk,
                  start_times),
        booking_{.gaps = std::vector<bool>(gaps.size()),
                 .relief = std::vector<Bytes>(start_times.size())} {
    if (limits.has_disk_behind_host())
      disk_link_.emplace(limits.machine.disk_link(), limits.disk - limits.host, start_times);
  }

  LinkReservation make(std::span<const double> prices) && {
    std::vector<int> waiting = by_priority(prices);
    const Bytes excess = resident_.max(0, trace_.size()) - limits_.memory;
    for (int stage = kStages - 1; stage >= 0 && excess > 0; --stage) {
      const Bytes bound = limits_.memory + excess / kStages * stage;
      std::vector<int> left;
      for (const int id : waiting) {
        if (!(disk_link_ && try_reserve(id, *disk_link_, bound)) &&
            !try_reserve(id, top_link_, bound))
          left.push_back(id);
      }
      waiting = std::move(left);
    }
    std::partial_sum(booking_.relief.begin(), booking_.relief.end(), booking_.relief.begin());
    booking_.relief.pop_back();
    return std::move(booking_);
  }

 private:
  using Ranges = std::array<std::pair<OpIndex, OpIndex>, 2>;  // in a step, and in the next

  // A lower tier, and the link to it from the tier above.
  struct Tier {
    Tier(const Machine& machine, Bytes capacity, const OpStartTimes& start_times)
        : link(machine),
          space(capacity),
          held(std::vector<Bytes>(start_times.size())),
          writes(start_times.back()),
          reads(start_times.back()) {}

    Machine link;
    Bytes space;
    Profile held;
    LinkTimeline writes;
    LinkTimeline reads;  // they end by a deadline, so it runs backwards from the step's end
  };

  // Of twins, the one at the step's end stands for both.
  std::vector<int> by_priority(std::span<const double> prices) const {
    std::vector<std::tuple<double, Seconds, int>> ranked;
    for (int id = 0; id < std::ssize(gaps_); ++id) {
      const Gap& gap = gaps_[id];
      const Seconds length = start_times_[gap.to] - start_times_[gap.from] +
                             (gap.twin < 0 ? 0 : start_times_[gaps_[gap.twin].to]);
      if (gap.twin > id || trace_.slots[gap.slot].wanted() ||
          (gap.ends_in_use && length < top_link_.link.read_time(trace_.slots[gap.slot].size())))
        continue;
      // Prices within a power of two count as equal.
      ranked.emplace_back(prices.empty() ? 0 : -std::logb(prices[id]), -length, id);
    }
    std::ranges::sort(ranked);
    std::vector<int> order;
    order.reserve(ranked.size());
    for (const auto& [price, length, id] : ranked) order.push_back(id);
    return order;
  }

  // Reserves the gap if the links can have it away at some operator that is above `bound`.
  bool try_reserve(int id, Tier& tier, Bytes bound) {
    const Gap& gap = gaps_[id];
    const Gap& last = gap.twin < 0 ? gap : gaps_[gap.twin];
    const Bytes size = trace_.slots[gap.slot].size();
    const Tier*& home = homes_[copies_.of_gap[id]];
    if (home != nullptr && home != &tier) return false;
    const bool writes = home == nullptr && !copies_.all[copies_.of_gap[id]].constant;

    const Seconds out = start_times_[gap.from];
    const auto written = [&](const Tier& hop) {
      return writes ? hop.writes.end(out, hop.link.write_time(size)) : out;
    };
    const auto due = [&](const Tier& hop) {
      return std::min(period_ - start_times_[last.to] + hop.link.margin, period_);
    };
    const auto lead = [&](const Tier& hop) {
      return last.ends_in_use ? hop.reads.end(due(hop), hop.link.read_time(size)) : 0;
    };
    const bool to_disk = &tier != &top_link_;
    const Seconds gone = to_disk ? std::max(written(top_link_),
                                            written(tier) - tier.link.write_time(limits_.staging()))
                                 : written(top_link_);
    const Seconds early = to_disk ? std::max(lead(top_link_), lead(tier)) : lead(top_link_);
    if (early > period_) return false;
    const OpIndex back = last.ends_in_use ? position_at(start_times_, period_ - early) : last.to;

    Ranges away{{{position_from(start_times_, gone), back}}};
    Ranges whole{{{gap.from, gap.to}}};
    if (gap.twin >= 0) {
      away = {{{away[0].first, gap.to}, {position_from(start_times_, gone - period_), back}}};
      whole[1] = {last.from, last.to};
    }
    if (most(resident_, away) <= bound) return false;
    if (tier.space < kUnlimited) {
      if (most(tier.held, whole) + size > tier.space) return false;
      for (const auto& [from, to] : whole) tier.held.add(from, to, size);
    }

    const auto reserve = [&](Tier& hop) {
      if (writes) hop.writes.reserve(out, written(hop));
      if (last.ends_in_use) hop.reads.reserve(due(hop), lead(hop));
    };
    reserve(top_link_);
    if (to_disk) reserve(tier);
    home = &tier;
    relieve(id, away, size);
    return true;
  }

  void relieve(int id, const Ranges& away, Bytes size) {
    booking_.gaps[id] = true;
    if (gaps_[id].twin >= 0) booking_.gaps[gaps_[id].twin] = true;
    for (const auto& [from, to] : away) {
      if (from >= to) continue;
      resident_.add(from, to, -size);
      booking_.relief[from] += size;
      booking_.relief[to] -= size;
    }
  }

  static Bytes most(const Profile& profile, const Ranges& ranges) {
    return std::max(profile.max(ranges[0].first, ranges[0].second),
                    profile.max(ranges[1].first, ranges[1].second));
  }

  const Trace& trace_;
  const std::vector<Gap>& gaps_;
  const Limits& limits_;
  const OpStartTimes& start_times_;
  const Seconds period_;
  const Copies copies_;
  std::vector<const Tier*> homes_;  // for each copy, once its write is reserved
  Profile resident_;
  Tier top_link_;
  std::optional<Tier> disk_link_;
  LinkReservation booking_;  // until the end, its relief holds the changes from each operator on
};

}  // namespace

LinkReservation reserve_link(const Trace& trace, const TraceIndex& index,
                             const std::vector<Gap>& gaps, const Limits& limits,
                             const OpStartTimes& start_times, std::span<const double> prices) {
  return Booker(trace, index, gaps, limits, start_times).make(prices);
}

}  // namespace ebbtide
