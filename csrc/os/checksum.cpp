#include "os/checksum.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace ebbtide {
namespace {

constexpr Bytes kLine = 64;
constexpr Bytes kSamples = 256;

// A lane for each word of a line, so that the multiplications overlap. Each step is a bijection of
// the lane, so one changed word always shows.
class Sum {
 public:
  void add(const std::byte* data, Bytes size = kLine) {
    Lanes words{};
    std::memcpy(words.data(), data, size);
    for (std::size_t i = 0; i < words.size(); ++i) lanes_[i] = step(lanes_[i], words[i]);
  }

  std::uint64_t value() const {
    std::uint64_t sum = 0;
    for (const std::uint64_t lane : lanes_) sum = step(sum, lane);
    return sum;
  }

 private:
  using Lanes = std::array<std::uint64_t, kLine / sizeof(std::uint64_t)>;

  static std::uint64_t step(std::uint64_t sum, std::uint64_t word) {
    return std::rotl((sum ^ word) * 0x9e3779b97f4a7c15, 29);
  }

  Lanes lanes_{};
};

std::uint64_t every(Bytes stride, os::Span bytes) {
  Sum sum;
  const Bytes whole = round_down(bytes.size, kLine);
  for (Bytes offset = 0; offset < whole; offset += stride) sum.add(bytes.data + offset);
  sum.add(bytes.data + whole, bytes.size - whole);
  return sum.value();
}

}  // namespace

std::uint64_t checksum(os::Span bytes) { return every(kLine, bytes); }

std::uint64_t sampled_checksum(os::Span bytes) {
  // An odd number of lines, so that the samples do not all fall in one column.
  return every((round_down(bytes.size / kLine / kSamples, 2) + 1) * kLine, bytes);
}

}  // namespace ebbtide
