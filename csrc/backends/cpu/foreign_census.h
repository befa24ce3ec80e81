#pragma once

#include "backends/cpu/pages/mapped_files.h"
#include "engine/operation.h"

namespace ebbtide {

// How much of the program's own mapped files and foreign storages is resident. Counting takes time
// by the page, so it is done only when the overhead has changed, and for a small share of the time.
// Not thread-safe: the engine's lock covers it.
class ForeignCensus {
 public:
  explicit ForeignCensus(MappedFiles& files) : files_(files) {}

  // `size` is that of the framework's foreign storages.
  const MappedFiles::Resident& count(Framework& framework, Bytes size, Bytes overhead,
                                     const MemoryUse& use);
  const MappedFiles::Resident& last() const { return resident_; }
  // The next count is made whatever it costs.
  void expire() { expired_ = true; }

 private:
  MappedFiles& files_;
  MappedFiles::Resident resident_;
  Bytes size_ = 0;
  Bytes overhead_ = 0;
  Seconds paid_until_ = 0;
  bool expired_ = true;
};

}  // namespace ebbtide
