#pragma once

#include <map>

#include "simulator/core/types.h"

namespace ebbtide::sim {

using Tag = uint64_t;

// What a large allocation holds until it is written.
inline constexpr Tag kUnwritten = 0;
// A tag with this bit stands for the same thing at every offset, as that one does.
inline constexpr Tag kUniform = Tag{1} << 63U;

Tag mix(Tag tag, uint64_t value);
Tag hash_bytes(Span span);

// What stands for the bytes of large allocations in hollow mode. A kernel tags its results with a
// hash of the operator and its inputs, and copies carry tags along. So a range that is stale,
// missing or misplaced changes every result that depends on it, as its bytes would.
//
// An address with no tag holds real bytes. Tags change when work is enqueued, which equals every
// order of running it that has no race.
class Tags {
 public:
  // A stretch of a span. `origin` is its offset in the range that first got the tag.
  struct Run {
    size_t offset;
    size_t size;
    bool tagged;
    Tag tag;
    size_t origin;
  };

  void set(Span span, Tag tag, size_t origin = 0);
  void erase(Span span);
  void clear() { ranges_.clear(); }

  // They cover the span, and each is as long as it can be.
  std::vector<Run> runs(Span span) const;
  bool any(Span span) const;
  // The same for the same contents, wherever they are and however they got there. It reads the
  // real bytes, so the work that writes them must have run.
  Tag digest(Span span) const;

 private:
  struct Range {
    uintptr_t end;
    Tag tag;
    size_t origin;
  };
  using Ranges = std::map<uintptr_t, Range>;

  Ranges::const_iterator first_past(uintptr_t address) const;
  Ranges::iterator split(uintptr_t address);

  Ranges ranges_;
};

// Gives a tag as bytes, for memory that can't hold one. They are a small number in any type.
void spell_out(Tag tag, Span span);

}  // namespace ebbtide::sim
