#pragma once

#include <cstdint>
#include <vector>

#include "backends/cpu/pages/spill_views.h"
#include "os/gate.h"
#include "os/mappings.h"

namespace ebbtide {

// The mappings of files that hold the program's data, and what is known of each. Libraries,
// devices, shared memory and the spill file are not among them. Not thread-safe.
class DataMappings {
 public:
  struct Entry : os::FileMapping {
    // As far as is known it was made through the gate, and so will not end behind the gate's back.
    bool gated = false;
    bool changed = false;  // by a call since it was listed, so that none of this need hold
    // Of a private one that is read-only: whether no page was stored to before that.
    std::optional<bool> pristine{};
  };

  explicit DataMappings(SpillViews& views) : views_(views) {}

  std::vector<Entry>& all() { return entries_; }  // by address
  bool overlap(os::Span span) const;
  // Whether the gate has seen a call that the list does not reflect.
  bool outdated() const { return outdated_ || installations_ != os::gate::installations(); }

  // Reads the kernel's list again.
  void refresh();
  // Marks what the logged calls have changed. It allocates nothing.
  void read_log(os::gate::Closed& gate) noexcept;
  void mark_changed(Entry& entry) noexcept { entry.changed = outdated_ = true; }
  // Fills in `pristine`.
  void find_pristine(os::PageMap& pages);

 private:
  bool was_made_through_gate(const os::FileMapping& mapping) const;

  SpillViews& views_;
  std::vector<Entry> entries_;
  std::vector<os::Span> new_files_;  // since the last refresh, as many as it has capacity for
  bool missed_new_files_ = false;
  bool outdated_ = true;
  std::uint64_t installations_ = 0;
};

}  // namespace ebbtide
