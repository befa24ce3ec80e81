#include "plan/booking.h"

#include <array>
#include <cmath>
#include <numeric>

#include "plan/calendar.h"
#include "plan/copies.h"
#include "plan/profile.h"

namespace ebbtide {
namespace {

// Demand is lowered in this many stages, so that the highest peaks are served first.
constexpr int kStages = 4;

class Booker {
 public:
  Booker(const Trace& trace, const TraceIndex& index, const std::vector<Gap>& gaps,
         const Limits& limits, const Pace& pace)
      : trace_(trace),
        gaps_(gaps),
        limits_(limits),
        pace_(pace),
        period_(pace.back()),
        copies_(trace, gaps),
        homes_(copies_.all.size()),
        resident_(index.demand),
        near_(limits.machine, limits.has_far_tier() ? limits.host - limits.staging() : limits.disk,
              pace),
        booking_{.gaps = std::vector<bool>(gaps.size()),
                 .relief = std::vector<Bytes>(pace.size())} {
    if (limits.has_far_tier())
      far_.emplace(limits.machine.far_link(), limits.disk - limits.host, pace);
  }

  Booking make(std::span<const double> prices) && {
    std::vector<int> waiting = by_priority(prices);
    const Bytes excess = resident_.max(0, trace_.size()) - limits_.memory;
    for (int stage = kStages - 1; stage >= 0 && excess > 0; --stage) {
      const Bytes bound = limits_.memory + excess / kStages * stage;
      std::vector<int> left;
      for (const int id : waiting) {
        if (!(far_ && try_book(id, *far_, bound)) && !try_book(id, near_, bound))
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
    Tier(const Machine& machine, Bytes capacity, const Pace& pace)
        : link(machine),
          space(capacity),
          held(std::vector<Bytes>(pace.size())),
          writes(pace.back()),
          reads(pace.back()) {}

    Machine link;
    Bytes space;
    Profile held;
    Calendar writes;
    Calendar reads;  // they end by a deadline, so it runs backwards from the step's end
  };

  // Of twins, the one at the step's end stands for both.
  std::vector<int> by_priority(std::span<const double> prices) const {
    std::vector<std::tuple<double, Seconds, int>> ranked;
    for (int id = 0; id < std::ssize(gaps_); ++id) {
      const Gap& gap = gaps_[id];
      const Seconds length =
          pace_[gap.to] - pace_[gap.from] + (gap.twin < 0 ? 0 : pace_[gaps_[gap.twin].to]);
      if (gap.twin > id || trace_.slots[gap.slot].wanted() ||
          (gap.ends_in_use && length < near_.link.read_time(trace_.slots[gap.slot].size())))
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

  // Books the gap if the links can have it away at some operator that is above `bound`.
  bool try_book(int id, Tier& tier, Bytes bound) {
    const Gap& gap = gaps_[id];
    const Gap& last = gap.twin < 0 ? gap : gaps_[gap.twin];
    const Bytes size = trace_.slots[gap.slot].size();
    const Tier*& home = homes_[copies_.of_gap[id]];
    if (home != nullptr && home != &tier) return false;
    const bool writes = home == nullptr && !copies_.all[copies_.of_gap[id]].constant;

    const Seconds out = pace_[gap.from];
    const auto written = [&](const Tier& hop) {
      return writes ? hop.writes.end(out, hop.link.write_time(size)) : out;
    };
    const auto due = [&](const Tier& hop) {
      return std::min(period_ - pace_[last.to] + hop.link.margin, period_);
    };
    const auto lead = [&](const Tier& hop) {
      return last.ends_in_use ? hop.reads.end(due(hop), hop.link.read_time(size)) : 0;
    };
    const bool far = &tier != &near_;
    const Seconds gone =
        far ? std::max(written(near_), written(tier) - tier.link.write_time(limits_.staging()))
            : written(near_);
    const Seconds early = far ? std::max(lead(near_), lead(tier)) : lead(near_);
    if (early > period_) return false;
    const OpIndex back = last.ends_in_use ? position_at(pace_, period_ - early) : last.to;

    Ranges away{{{position_from(pace_, gone), back}}};
    Ranges whole{{{gap.from, gap.to}}};
    if (gap.twin >= 0) {
      away = {{{away[0].first, gap.to}, {position_from(pace_, gone - period_), back}}};
      whole[1] = {last.from, last.to};
    }
    if (most(resident_, away) <= bound) return false;
    if (tier.space < kUnlimited) {
      if (most(tier.held, whole) + size > tier.space) return false;
      for (const auto& [from, to] : whole) tier.held.add(from, to, size);
    }

    const auto book = [&](Tier& hop) {
      if (writes) hop.writes.book(out, written(hop));
      if (last.ends_in_use) hop.reads.book(due(hop), lead(hop));
    };
    book(near_);
    if (far) book(tier);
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
  const Pace& pace_;
  const Seconds period_;
  const Copies copies_;
  std::vector<const Tier*> homes_;  // for each copy, once its write is booked
  Profile resident_;
  Tier near_;
  std::optional<Tier> far_;
  Booking booking_;  // until the end, its relief holds the changes from each operator on
};

}  // namespace

Booking book_swaps(const Trace& trace, const TraceIndex& index, const std::vector<Gap>& gaps,
                   const Limits& limits, const Pace& pace, std::span<const double> prices) {
  return Booker(trace, index, gaps, limits, pace).make(prices);
}

}  // namespace ebbtide
