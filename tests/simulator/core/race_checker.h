#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "simulator/core/vector_clock.h"

namespace ebbtide::sim {

// Happens-before over byte ranges. It sees work as it is enqueued, so what it finds does not depend
// on when the work runs.
class RaceChecker {
 public:
  // Work on a stream, or with no stream the host.
  struct Actor {
    std::string_view name;
    std::optional<StreamId> stream;
    const VectorClock& clock;
  };

  void allocate(Span span) { live_[span.begin()] = span.end(); }
  bool is_live(Span span) const;
  // The live allocation that holds the address, or an empty span.
  Span block_at(const void* data) const;
  // The past uses stay, to be checked against the next owner's. Returns those that are ordered
  // before the free, and reports the others.
  VectorClock free(const Actor& actor, Span span);
  // The span went back to the system.
  void forget(Span span);

  // The host's accesses are checked but not kept: all later work is ordered after them.
  void access(const Actor& actor, Span span, Access access);

  void report(const Actor& actor, std::string_view verb, Span span, std::string_view problem);
  std::vector<std::string> take_reports();

 private:
  struct Use {
    std::string_view name;
    StreamId stream;
    Tick tick;
  };
  struct Range {
    uintptr_t end;
    std::optional<Use> write;
    std::vector<Use> reads;  // since the write, the last of each stream
  };
  using Ranges = std::map<uintptr_t, Range>;

  void check(const Actor& actor, std::string_view verb, Span span, Access access);
  void add_read(Span span, const Use& use);
  Ranges::iterator first_past(uintptr_t address);
  Ranges::iterator split(uintptr_t address);
  std::string_view intern(std::string_view name);

  std::map<uintptr_t, uintptr_t> live_;
  Ranges ranges_;
  std::set<std::string, std::less<>> names_;
  std::vector<std::string> reports_;
  size_t unreported_ = 0;
};

}  // namespace ebbtide::sim
