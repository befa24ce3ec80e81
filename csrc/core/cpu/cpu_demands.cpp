// Rebuilding for an access outside any operator, on a thread that does nothing else.
#include <cstring>

#include "cpu/cpu_runtime.h"
#include "memory/helper_thread.h"
#include "runtime/log.h"

namespace ebbtide {

// Inside a parallel loop, or after a fork, a kernel would not get the threads that it first had.
bool CpuRuntime::delegate_rebuild(const Operation& asker, Versions targets) {
  if (asker.serves_demands || !(asker.context.worker_thread || forked_)) return false;
  for (const auto& target : targets) {
    if (target->dropped()) demand(*target->holder);
  }
  return true;
}

// Parts it from its version, where nothing may be thrown or replayed.
void CpuRuntime::give_address_away(Lock& lock, Storage& storage) noexcept {
  while (storage.state == State::kDropped) {
    demand(storage);
    operation_ended_.wait(lock);
  }
  while (storage.version && storage.version->wanted > 0) operation_ended_.wait(lock);
  const std::shared_ptr<Version> version = storage.version;
  if (!version) return;
  try {
    if (!version->recipe && !RecipeBook::dependents(*version).empty()) {
      if (session_ && session_->watching())
        std::ignore = session_->mover().make_room(storage.size());
      return preserve(nullptr, version);
    }
  } catch (const std::exception& error) {
    log_debug("could not preserve a recipe's input: ", error.what());
  }
  give_up(*version);
}

void CpuRuntime::demand(Storage& storage) {
  storage.activation = false;  // whoever wants it this way may want it again
  pages(storage).demand();
}

void CpuRuntime::start_serving_demands() {
  if (!demand_thread_) demand_thread_ = std::make_unique<std::thread>([this] { serve_demands(); });
}

void CpuRuntime::stop_serving_demands(Lock& lock) {
  if (!demand_thread_ || std::exchange(stopping_, true)) return;
  lock.unlock();
  Guard::wake();
  demand_thread_->join();
  lock.lock();
  demand_thread_.reset();
  stopping_ = false;
  operation_ended_.notify_all();
}

void CpuRuntime::serve_demands() {
  become_helper_thread("ebbtide-rebuild");
  while (true) {
    Guard::await_demand();
    Lock lock(mutex_);
    if (stopping_) return;
    std::vector<std::shared_ptr<Version>> demanded;
    for (Storage& storage : residency_.all()) {
      if (storage.state != State::kDropped || !pages(storage).demanded()) continue;
      storage.activation = false;
      demanded.push_back(storage.version);
    }
    for (const auto& version : demanded) serve(lock, version);
  }
}

// The waiting thread cannot be refused, so its bytes come before the budget.
void CpuRuntime::serve(Lock& lock, const std::shared_ptr<Version>& version) noexcept {
  static const OperatorInfo kServing{.name = "Reading a dropped tensor"};
  Operation asker(kServing);
  asker.serves_demands = true;
  asker.context.worker_thread = true;
  asker.bound = session_ && session_->watching();
  for (bool hopeless = false; version->dropped(); asker.bound = false) {
    try {
      if (hopeless) {
        // Bytes of all ones are NaN in every float format, and the next operator reports it.
        std::unique_ptr<PageBlock> block = allocate_block(version->holder->size());
        const os::Span bytes = block->span();
        std::memset(bytes.data, 0xff, bytes.size);
        Storage& poison = add(std::move(block), bytes, State::kResident);
        retain(poison);
        refill(*version->holder, poison);
      } else {
        rebuild(lock, asker, {&version, 1});
      }
    } catch (const std::exception& error) {
      log_debug("could not rebuild: ", error.what());
      if (hopeless) operation_ended_.wait_for(lock, std::chrono::milliseconds(10));
      if (asker.bound || std::exchange(hopeless, true)) continue;
      lost_ = std::make_exception_ptr(std::runtime_error(
          error.what() + std::string(" It was read outside an operator, and got NaN.")));
    }
  }
}

}  // namespace ebbtide
