#include "os/process_memory.h"

#include <array>
#include <charconv>
#include <fstream>

namespace ebbtide {

ProcessMemory::ProcessMemory() : statm_(os::File::open_for_reading("/proc/self/statm")) {
  counts_whole_mappings_ = read().data == 0;  // on Linux, every process has a stack
}

MemoryUse ProcessMemory::read() const {
  std::array<char, 160> text{};
  const Bytes size = statm_.read_some({reinterpret_cast<std::byte*>(text.data()), text.size()});
  std::array<Bytes, 6> pages{};  // size, resident, shared, text, unused, data
  const char* next = text.data();
  const char* end = next + size;
  for (Bytes& field : pages) {
    if (next < end) next = std::from_chars(next, end, field).ptr + 1;
  }
  const Bytes page = os::page_size();
  return {.resident = pages[1] * page,
          .file_backed = pages[counts_whole_mappings_ ? 1 : 2] * page,
          .addresses = pages[0] * page,
          .data = pages[5] * page};
}

Bytes ProcessMemory::high_water_mark() const {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (Bytes kib = 0; word == "VmHWM:" && status >> kib) return kib * kKiB;
  }
  return 0;
}

Bytes ProcessMemory::anonymous() {
  constexpr std::string_view kField = "Anonymous:";
  std::ifstream smaps("/proc/self/smaps");
  Bytes sum = 0;
  for (std::string line; std::getline(smaps, line);) {
    if (line.starts_with(kField)) sum += std::stoll(line.substr(kField.size())) * kKiB;
  }
  return sum;
}

}  // namespace ebbtide
