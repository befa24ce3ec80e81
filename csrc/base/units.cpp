#include "base/units.h"

#include <array>
#include <cstdio>

namespace ebbtide {

std::string format_size(Bytes size) {
  if (size < kKiB) return std::to_string(size) + " B";
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(size) / kKiB;
  std::size_t unit = 0;
  for (; value >= kKiB; ++unit) value /= kKiB;
  std::array<char, 32> text{};
  (void)std::snprintf(text.data(), text.size(), "%.2f %s", value, kUnits.at(unit));
  return text.data();
}

}  // namespace ebbtide
