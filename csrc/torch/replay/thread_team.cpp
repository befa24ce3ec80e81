#include "replay/thread_team.h"

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>

#include <limits>

// From the OpenMP runtime and MKL that torch has loaded, if it uses them. at::set_num_threads would
// also change what new threads start with, and at::parallel_for is serial unless the adapter links
// an OpenMP runtime of its own.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void GOMP_parallel(void (*)(void*), void*, unsigned,
                                                             unsigned);
[[gnu::weak, gnu::visibility("default")]] int omp_get_thread_num();
[[gnu::weak, gnu::visibility("default")]] void omp_set_num_threads(int);
[[gnu::weak, gnu::visibility("default")]] int MKL_Set_Num_Threads_Local(int);
}
// NOLINTEND(readability-identifier-naming)

namespace ebbtide {
namespace {

using TeamTask = c10::function_ref<void(int)>;

void on_each_thread(int threads, TeamTask task) {
  if (threads == 1 || GOMP_parallel == nullptr) return task(0);
  GOMP_parallel([](void* shared) { (*static_cast<TeamTask*>(shared))(omp_get_thread_num()); },
                &task, threads, 0);
}

void set_own_thread_count(int threads) {
  if (omp_set_num_threads == nullptr) return at::set_num_threads(threads);
  omp_set_num_threads(threads);
  if (MKL_Set_Num_Threads_Local != nullptr) MKL_Set_Num_Threads_Local(threads);
}

thread_local std::shared_ptr<const ThreadTeam> last_seen_team;

}  // namespace

ThreadTeam::Mode ThreadTeam::Mode::current() {
  Mode mode{.rounding = std::fegetround()};
  std::fegetenv(&mode.environment);
  const volatile float smallest_normal = std::numeric_limits<float>::min();
  const volatile float half = smallest_normal / 2;
  mode.flushes = half == 0;
  std::fesetenv(&mode.environment);
  return mode;
}

// Workers are asked again unless all of them, and their parent, have only had the default mode.
std::shared_ptr<const ThreadTeam> ThreadTeam::current() {
  const int threads = at::get_num_threads();
  const auto is_default = [](const Mode& mode) { return mode == Mode(); };
  if (last_seen_team && std::ssize(last_seen_team->modes_) == threads &&
      std::ranges::all_of(last_seen_team->modes_, is_default) && is_default(Mode::current())) {
    return last_seen_team;
  }
  auto team = std::make_shared<ThreadTeam>();
  team->modes_.assign(threads, Mode::current());  // OpenMP may give fewer
  on_each_thread(threads, [&](int thread) { team->modes_[thread] = Mode::current(); });
  if (!last_seen_team || *last_seen_team != *team) last_seen_team = std::move(team);
  return last_seen_team;
}

void ThreadTeam::apply() const {
  const auto threads = static_cast<int>(modes_.size());
  if (at::get_num_threads() != threads) set_own_thread_count(threads);
  if (*current() == *this) return;
  on_each_thread(threads, [&](int thread) { std::fesetenv(&modes_[thread].environment); });
  last_seen_team.reset();
}

}  // namespace ebbtide
