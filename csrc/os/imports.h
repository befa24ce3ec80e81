#pragma once

#include <cstdint>
#include <map>
#include <vector>

struct dl_phdr_info;

namespace ebbtide::os {

struct Replacement {
  const char* name;
  void* original;
  void* substitute;  // must stay callable until the process ends
};

// Redirects the calls that the loaded libraries make to some functions of the C library, by
// rewriting the addresses that the loader gave them. Other threads may be calling those functions,
// and loading libraries. Not thread-safe itself.
class ImportTables {
 public:
  explicit ImportTables(std::vector<Replacement> replacements)
      : replacements_(std::move(replacements)) {}

  struct Outcome {
    bool changed = false;
    // False if a library is still being loaded, or has another tool's function, which is left
    // there.
    bool complete = true;
  };
  // Only a library that is new takes more than a microsecond.
  Outcome replace();

 private:
  struct Slot {
    void** address;
    const Replacement* replacement;
    bool is_canonical;  // the library's stub serves as the function's address, and so as `original`
  };

  std::vector<Slot> find_slots(const dl_phdr_info& library) const;
  void replace_in(const dl_phdr_info& library, Outcome& outcome);

  const std::vector<Replacement> replacements_;
  std::map<const void*, std::vector<Slot>> slots_;  // by the library's program headers
  std::uint64_t unloads_ = 0;
};

}  // namespace ebbtide::os
