#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <cstring>

#include "os/os.h"

namespace ebbtide {

// The tests run in the build folder, which is on a real disk more often than /tmp is.
inline const char* const kFolder = ".";

// One word in each 512 bytes, which is enough to tell any page from any other.
inline void fill(os::Span span, std::uint64_t seed) {
  for (Bytes at = 0; at + 8 <= span.size; at += 512) {
    const std::uint64_t word = (seed << 40U) + at;
    std::memcpy(span.data + at, &word, sizeof word);
  }
}

inline bool holds(os::Span span, std::uint64_t seed) {
  for (Bytes at = 0; at + 8 <= span.size; at += 512) {
    const std::uint64_t word = (seed << 40U) + at;
    if (std::memcmp(span.data + at, &word, sizeof word) != 0) return false;
  }
  return true;
}

using os::resident_bytes;

// Makes `count` calls of one kind fail, after `skip` have passed.
class Fault {
 public:
  Fault(os::Call call, int code, int skip = 0, int count = 1 << 30) {
    call_ = call;
    code_ = code;
    skip_ = skip;
    count_ = count;
    seen_ = 0;
    os::set_fault_hook([](os::Call asked) {
      if (asked != call_) return 0;
      const int place = seen_++ - skip_;
      return place >= 0 && place < count_ ? code_.load() : 0;
    });
  }
  ~Fault() { os::set_fault_hook(nullptr); }

  static bool struck() { return seen_ > skip_; }

 private:
  static inline std::atomic<os::Call> call_;
  static inline std::atomic<int> code_, skip_, count_, seen_;
};

}  // namespace ebbtide
