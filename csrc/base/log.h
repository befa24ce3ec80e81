#pragma once

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string_view>

namespace ebbtide {

inline bool debug_logging() {
  static const bool enabled = [] {
    const char* level = std::getenv("EBBTIDE_LOG");  // NOLINT(concurrency-mt-unsafe)
    return level != nullptr && std::string_view(level) == "debug";
  }();
  return enabled;
}

// One line on standard error. Test `debug_logging` first where the parts are costly to make.
template <typename... Parts>
void log_debug(const Parts&... parts) {
  if (!debug_logging()) return;
  std::ostringstream line;
  ((line << "ebbtide: ") << ... << parts) << '\n';
  (void)std::fputs(line.str().c_str(), stderr);
}

}  // namespace ebbtide
