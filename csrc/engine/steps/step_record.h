#pragma once

#include "engine/stats.h"
#include "engine/steps/step_timeline.h"

namespace ebbtide {

// All that a trace file says of one step.
struct StepRecord {
  Trace trace;                       // with its times as they were measured
  Seconds interference_seconds = 0;  // from them, by transfers
  Limits limits;
  StepTimeline::Step timeline;
  Bytes overhead = 0;
  Bytes released_code = 0;
  Bytes headroom = 0;
  Bytes smallest_budget = 0;  // for the largest operator of the whole session
  bool partial = false;       // it is only the end of a step that was too long
  std::int64_t number = 0;    // from 1
  Counters counters{};
  std::optional<Prediction> prediction{};
};

}  // namespace ebbtide
