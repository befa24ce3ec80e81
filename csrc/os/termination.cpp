#include "os/termination.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <thread>

#include "os/helper_thread.h"

namespace ebbtide::os {
namespace {

constexpr std::time_t kSecondsForLastWords = 20;

sem_t terminating;
std::atomic<pid_t> listening_process{0};

void terminate_by_default() {
  std::signal(SIGTERM, SIG_DFL);
  kill(getpid(), SIGTERM);
}

void on_sigterm(int /*signal*/) {
  const int error = errno;
  getpid() == listening_process ? void(sem_post(&terminating)) : terminate_by_default();
  errno = error;
}

void listen_for_sigterm(const std::function<void()>& last_words) {
  become_helper_thread("ebbtide-term");
  while (sem_wait(&terminating) != 0) continue;
  sigevent when_late{};
  when_late.sigev_notify = SIGEV_THREAD;
  when_late.sigev_notify_function = [](sigval) { terminate_by_default(); };
  const itimerspec delay{.it_interval = {}, .it_value = {kSecondsForLastWords, 0}};
  timer_t timer{};
  if (timer_create(CLOCK_MONOTONIC, &when_late, &timer) == 0 &&
      timer_settime(timer, 0, &delay, nullptr) == 0) {
    last_words();
  }
  terminate_by_default();
}

}  // namespace

void before_termination(std::function<void()> last_words) {
  struct sigaction action {};
  sigaction(SIGTERM, nullptr, &action);
  if (action.sa_handler != SIG_DFL && action.sa_handler != &on_sigterm) return;
  sem_init(&terminating, 0, 0);
  std::thread(listen_for_sigterm, std::move(last_words)).detach();
  listening_process = getpid();
  action.sa_handler = &on_sigterm;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace ebbtide::os
