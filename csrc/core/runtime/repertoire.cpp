#include "runtime/repertoire.h"

#include <array>

#include "plan/check.h"
#include "plan/planner.h"

namespace ebbtide {
namespace {

constexpr std::size_t kMostKnownSteps = 8;
// These bound the memory that long traces take. The newest step and its last plan always stay.
constexpr OpIndex kMostKnownOps = 100'000;
constexpr OpIndex kMostPlannedOps = 24'000;  // for each step
constexpr OpIndex kMostCourses = 16;

constexpr Bytes kTypicalSize = 8 * kMiB;

// A plan aims this far under the limit, so that it survives the limit's small drifts.
Bytes drift(Bytes limit) {
  return std::clamp<Bytes>(limit / 16, 0, 2 * kMiB) + std::max<Bytes>(limit, 0) / 128;
}

bool similar(double one, double other) { return one < 2 * other && other < 2 * one; }

bool same_wishes(const Trace& one, const Trace& other) {
  return std::ranges::all_of(std::array{Wish::kPreferKeep, Wish::kSwap, Wish::kKeep},
                             [&](Wish wish) { return one.count(wish) == other.count(wish); });
}

bool still_good(const KnownStep& known, const Course& course, Bytes peak, const Limits& limits) {
  const Bytes limit = limits.memory;
  if (course.plan.empty() && std::max(peak, course.roomy_peak) <= limit) return true;
  const Machine& then = known.limits.machine;
  // The first sighting's times are those of cold code, and its storages may have been new.
  return known.sightings > 1 && known.limits.memory - drift(limit) <= limit &&
         limit <= known.limits.memory + 8 * drift(limit) &&
         peak <= course.roomy_peak + drift(limit) / 2 + peak / 100 &&
         peak >= course.roomy_peak / 10 * 9 &&
         similar(then.write_speed, limits.machine.write_speed) &&
         similar(then.read_speed, limits.machine.read_speed) &&
         (!limits.has_far_tier() || course.prediction.far_written == 0 ||
          (similar(then.far_write_speed, limits.machine.far_write_speed) &&
           similar(then.far_read_speed, limits.machine.far_read_speed))) &&
         similar(then.cost(kTypicalSize), limits.machine.cost(kTypicalSize));
}

}  // namespace

FutureCourse::FutureCourse(Stream& planner, Trace trace, const Limits& limits)
    : course_(std::make_shared<std::shared_ptr<const Course>>()),
      made_(planner.submit(
          [course = course_, stop = stop_.get_token(), trace = std::move(trace), limits] {
            *course = std::make_shared<Course>(trace, make_plan(trace, limits, stop), limits);
          },
          Stream::Urgency::kUrgent)) {}

FutureCourse::FutureCourse(std::shared_ptr<const Course> course)
    : course_(std::make_shared<std::shared_ptr<const Course>>(std::move(course))) {}

FutureCourse::~FutureCourse() {
  if (made_ && !made_->cancel()) stop_.request_stop();
}

std::shared_ptr<const Course> FutureCourse::get(Seconds patience) const {
  if (patience > 0) {
    const Seconds deadline = now() + patience;
    while (pending() && now() < deadline)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return pending() ? nullptr : *course_;
}

void Repertoire::learn(Trace trace, const Limits& limits, const Course* followed) {
  if (!steps_.empty()) steps_.front().successor = trace.structure();
  const auto same = std::ranges::find(
      steps_, trace.structure(), [](const KnownStep& known) { return known.trace.structure(); });
  if (same != steps_.end()) {
    const bool surprised = same->scaling.learn(same->trace, trace);
    if (!surprised && followed != nullptr && same_wishes(same->trace, trace) &&
        still_good(*same, *followed, TraceIndex(trace).peak(), limits)) {
      steps_.splice(steps_.begin(), steps_, same);
      return;
    }
    // A plan that takes longer to make than a step does must still get its chance.
    if (followed == nullptr && !same->courses.empty() && same->courses.front().second->pending()) {
      steps_.splice(steps_.begin(), steps_, same);
      return;
    }
  }
  KnownStep& known = steps_.emplace_front(std::move(trace));
  known.limits = limits;
  if (same != steps_.end()) {
    known.sightings = same->sightings + 1;
    known.successor = same->successor;
    known.scaling.inherit(known.trace, same->scaling, same->trace);
    steps_.erase(same);
  }
  OpIndex ops = 0;
  for (const KnownStep& step : steps_) ops += step.trace.size();
  for (; steps_.size() > kMostKnownSteps || (steps_.size() > 1 && ops > kMostKnownOps);
       steps_.pop_back()) {
    ops -= steps_.back().trace.size();
  }
  course(known, 0);
}

std::shared_ptr<FutureCourse> Repertoire::course(KnownStep& known, int notch) {
  auto& courses = known.courses;
  // A user's plan is followed at any size, until the step's end asks for another.
  if (!plans_itself_) return courses.empty() ? nullptr : courses.front().second;
  const auto found =
      std::ranges::find(courses, notch, [](const auto& entry) { return entry.first; });
  if (found != courses.end()) {
    courses.splice(courses.begin(), courses, found);
    return found->second;
  }
  Trace trace = known.scaling.apply(known.trace, notch * kNotch);
  Limits limits = known.limits;
  // A step that fits moves nothing, however narrowly it fits.
  if (TraceIndex(trace).peak() > limits.memory) limits.memory -= drift(limits.memory);
  courses.emplace_front(notch, std::make_shared<FutureCourse>(planner_, std::move(trace), limits));
  ++plans_built_;
  const OpIndex most = std::clamp(kMostPlannedOps / known.trace.size(), 2, kMostCourses);
  if (std::ssize(courses) > most) courses.pop_back();
  return courses.front().second;
}

void Repertoire::set_plan(Hash structure, Plan plan) {
  KnownStep* known = find(structure);
  if (known == nullptr) return;
  auto course = std::make_shared<Course>(
      known->trace, checked(std::move(plan), known->trace, known->limits), known->limits);
  known->courses.assign(1, {0, std::make_shared<FutureCourse>(std::move(course))});
  ++plans_built_;
}

KnownStep* Repertoire::find(Hash structure) {
  for (KnownStep& known : steps_) {
    if (known.trace.structure() == structure) return &known;
  }
  return nullptr;
}

}  // namespace ebbtide
