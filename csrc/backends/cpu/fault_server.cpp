#include "backends/cpu/fault_server.h"

#include <cmath>

#include "base/log.h"
#include "os/helper_thread.h"

namespace ebbtide {
namespace {

thread_local constinit bool is_fault_server = false;

}  // namespace

void FaultServer::start() {
  context_.engine.lock().wait_until([&] { return !stopping_; }, INFINITY);
  if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
}

void FaultServer::stop() {
  if (stopping_ || !thread_.joinable()) return;
  stopping_ = true;
  std::thread thread = std::move(thread_);
  context_.engine.lock().unlocked([&] {
    Guard::wake();
    thread.join();
  });
  stopping_ = false;
  context_.engine.lock().notify_all();
}

bool FaultServer::must_serve(const Operation& asker) const {
  return (asker.context.worker_thread || in_forked_child_) && !is_fault_server;
}

void FaultServer::request_and_wait(const Operation& asker, Versions targets) {
  while (std::ranges::any_of(targets, &Version::missing)) {
    for (const auto& target : targets) target->throw_if_failed();
    for (const auto& target : targets) {
      if (!target->missing()) continue;
      if (target->holder == nullptr) {
        homeless_.push_back(target);
        Guard::wake();
        continue;
      }
      target->holder->activation = false;  // whoever wants it this way may want it again
      context_.pages.block_of(*target->holder).demand();
    }
    context_.engine.ops().wait_for_others(asker);
  }
}

void FaultServer::run() {
  become_helper_thread("ebbtide-rebuild");
  is_fault_server = true;
  while (true) {
    Guard::await_demand();
    const std::lock_guard held(context_.engine.lock());
    if (stopping_) return;
    std::vector<std::shared_ptr<Version>> demanded = std::exchange(homeless_, {});
    for (Storage& storage : context_.storages().all()) {
      if (storage.state != State::kDropped || !context_.pages.block_of(storage).demanded())
        continue;
      storage.activation = false;
      demanded.push_back(storage.version);
    }
    for (const auto& version : demanded) serve(version);
    expose_stored_to();
  }
}

void FaultServer::expose_stored_to() noexcept {
  Engine& engine = context_.engine;
  if (engine.framework().reports_addresses()) return;
  std::vector<StorageId> stored_to;
  for (const Storage& storage : context_.storages().all()) {
    if (context_.pages.block_of(storage).store_waits()) stored_to.push_back(storage.id());
  }
  for (const StorageId id : stored_to) {
    Storage* storage = context_.storages().find(id);
    if (storage == nullptr) continue;
    // It may have been dropped since the store began to wait.
    if (storage->state == State::kDropped) serve(std::shared_ptr(storage->version));
    if (storage->state == State::kDropped) continue;
    ++storage->held;
    engine.recomputer().before_exposing(*storage, {.worker_thread = true}, /*patience=*/0);
    --storage->held;
    ++storage->writes;
    engine.session().trace_droppable(*storage);
    context_.storages().expose(*storage);
  }
}

// A thread at a page fault cannot be given an error, so a shortage gets a few seconds to pass.
void FaultServer::serve(const std::shared_ptr<Version>& version) noexcept {
  constexpr int kAttempts = 300;
  for (int attempt = 1; version->missing(); ++attempt) {
    try {
      version->failure = nullptr;
      context_.engine.recomputer().rebuild_even_past_budget(version, {.worker_thread = true});
    } catch (const std::exception& error) {
      log_debug("could not rebuild: ", error.what());
      if (attempt < kAttempts) {
        context_.engine.lock().wait_for(0.01);
      } else if (version->missing()) {
        version->failure = std::current_exception();
        if (version->dropped()) context_.pages.block_of(*version->holder).mark_lost();
        return;
      }
    }
  }
}

}  // namespace ebbtide
