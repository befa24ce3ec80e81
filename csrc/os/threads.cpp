#include "os/threads.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>
#include <filesystem>
#include <fstream>
#include <optional>

namespace ebbtide::os {
namespace {

constexpr Seconds kLongestShortCall = 0.001;

// Empty once the thread has ended.
std::optional<Seconds> processor_time_of(int thread) {
  // The kernel's name for a thread's clock, as pthread_getcpuclockid makes it.
  const auto clock = static_cast<clockid_t>((~static_cast<unsigned>(thread) << 3U) | 6U);
  timespec time{};
  if (clock_gettime(clock, &time) != 0) return std::nullopt;
  return static_cast<Seconds>(time.tv_sec) + 1e-9 * static_cast<Seconds>(time.tv_nsec);
}

// A thread that waits for the kernel's lock on the mappings shows as D, not S.
bool is_asleep(int thread) {
  std::string line;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), line);
  const std::size_t name_end = line.rfind(") ");
  return name_end != std::string::npos && (line[name_end + 2] == 'S' || line[name_end + 2] == 'Z');
}

}  // namespace

void GracePeriod::begin() {
  listed_ = false;
  pending_.clear();
  std::error_code error;
  std::filesystem::directory_iterator entry("/proc/self/task", error);
  for (; !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    const int thread = std::stoi(entry->path().filename().string());
    if (const std::optional<Seconds> time = processor_time_of(thread)) pending_[thread] = *time;
  }
  listed_ = !error;
}

bool GracePeriod::is_over() {
  if (!listed_) begin();
  std::erase_if(pending_, [](const auto& entry) {
    const auto& [thread, then] = entry;
    const std::optional<Seconds> time = processor_time_of(thread);
    return !time || *time - then > kLongestShortCall || thread == syscall(SYS_gettid) ||
           is_asleep(thread);
  });
  return listed_ && pending_.empty();
}

}  // namespace ebbtide::os
