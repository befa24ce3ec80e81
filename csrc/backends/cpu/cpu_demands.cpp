// Rebuilding for an access outside any operator. The routes that announce one rebuild on their own
// thread. Native code that does not waits at a page fault, for a thread that does nothing else.
#include "backends/cpu/cpu_backend.h"
#include "base/log.h"
#include "os/helper_thread.h"

namespace ebbtide {
namespace {

const OperatorInfo& reading() {
  static const OperatorInfo kReading{.name = "Reading a dropped tensor"};
  return kReading;
}

}  // namespace

void CpuRuntime::expose(const std::byte* data, const Context& context) {
  Lock lock(mutex_);
  Storage* storage = storages_.find(data);
  if (storage == nullptr) return;
  bring_back(lock, std::shared_ptr(storage->version), context);
  give_address_away(lock, *storage, context);
  if (session_) session_->trace_droppable(*storage);
  storages_.expose(*storage);
  // A private view under RLIMIT_DATA waits for a store, which a system call does not make.
  if (storage->lent()) storage->block->prepare_write();
  if (storage->state == State::kSwapped) before_raw_access();
}

StorageId CpuRuntime::begin_reading(const std::byte* data, const Context& context) {
  Lock lock(mutex_);
  Storage* storage = storages_.find(data);
  if (storage == nullptr) return StorageId::kNone;
  bring_back(lock, std::shared_ptr(storage->version), context);
  if (storage->state == State::kLeaving) storages_.interrupt(*storage);
  ++storage->held;
  return storage->id();
}

void CpuRuntime::end_reading(StorageId id) noexcept {
  const Lock lock(mutex_);
  if (Storage* storage = storages_.find(id)) --storage->held;
}

bool CpuRuntime::set_stock_kernels(bool stock, const Context& context) {
  Lock lock(mutex_);
  stock_kernels_ = stock;
  const bool recomputed = recomputes_.exchange(session_ && session_->recomputes() && stock);
  if (stock) return recomputed;
  std::vector<std::shared_ptr<Version>> dropped;
  for (Storage& storage : storages_.all()) {
    storage.activation = false;
    if (storage.state == State::kDropped) dropped.push_back(storage.version);
  }
  for (const auto& version : dropped) bring_back(lock, version, context);
  for (Storage& storage : storages_.all()) {
    if (storage.version && storage.version->durable()) storage.version->recipe.reset();
  }
  return recomputed;
}

// A tensor that the program can reach outranks the budget.
void CpuRuntime::bring_back(Lock& lock, const std::shared_ptr<Version>& version,
                            const Context& context) {
  if (!version || !version->dropped()) return;
  Operation asker(reading());
  asker.context = context;
  asker.serves_demands = demand_thread_ && demand_thread_->get_id() == std::this_thread::get_id();
  asker.bound = session_ && session_->watching();
  try {
    return rebuild(lock, asker, {&version, 1});
  } catch (const BudgetError& error) {
    log_debug("rebuilding past the budget: ", error.what());
  } catch (const SpillError& error) {
    log_debug("rebuilding past the budget: ", error.what());
  }
  asker.bound = false;
  rebuild(lock, asker, {&version, 1});
}

// Inside a parallel loop, or after a fork, a kernel would not get the threads that it first had.
bool CpuRuntime::delegate_rebuild(const Operation& asker, Versions targets) {
  if (asker.serves_demands || !(asker.context.worker_thread || forked_)) return false;
  for (const auto& target : targets) {
    if (target->dropped()) demand(*target->holder);
  }
  return true;
}

// Parts a storage that is not dropped from its version.
void CpuRuntime::give_address_away(Lock& lock, Storage& storage, const Context& context) noexcept {
  Operation waiting(reading());
  waiting.context = context;
  storage.activation = false;
  while (storage.version && storage.version->wanted > 0) wait_for_others(lock, waiting);
  const std::shared_ptr<Version> version = storage.version;
  if (!version) return;
  try {
    if (!version->recipe && RecipeBook::has_dependents(*version)) {
      if (session_ && session_->watching())
        std::ignore = session_->evictor().make_room(storage.size());
      return preserve(nullptr, version);
    }
  } catch (const std::exception& error) {
    log_debug("could not preserve a recipe's input: ", error.what());
  }
  invalidate_version(*version);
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
    for (Storage& storage : storages_.all()) {
      if (storage.state != State::kDropped || !pages(storage).demanded()) continue;
      storage.activation = false;
      demanded.push_back(storage.version);
    }
    for (const auto& version : demanded) serve(lock, version);
  }
}

// A thread at a page fault cannot be given an error, so a shortage gets a few seconds to pass.
void CpuRuntime::serve(Lock& lock, const std::shared_ptr<Version>& version) noexcept {
  constexpr int kAttempts = 300;
  for (int attempt = 1; version->dropped(); ++attempt) {
    try {
      version->failure = nullptr;
      bring_back(lock, version, {.worker_thread = true});
    } catch (const std::exception& error) {
      log_debug("could not rebuild: ", error.what());
      if (attempt < kAttempts) {
        operation_ended_.wait_for(lock, std::chrono::milliseconds(10));
      } else if (version->dropped()) {
        version->failure = std::current_exception();
        return pages(*version->holder).mark_lost();
      }
    }
  }
}

}  // namespace ebbtide
