// A storage in RAM: allocating it, using it, and refusing an operator that does not fit.
#include "backends/cpu/cpu_backend.h"

#include <algorithm>
#include <cstring>

namespace ebbtide {
namespace {

// Outside the budget, larger requests are the framework's, which touches no page and refuses the
// impossible ones. The arena would make them resident at once.
constexpr Bytes kLargestUnbound = 256 * kMiB;

// Nothing can interrupt a kernel, so only one that needs no more than this is run on disk to be
// measured. That takes a few seconds at most.
constexpr Bytes kMostMeasured = 512 * kMiB;
constexpr Bytes kMostMeasuredIfReread = 128 * kMiB;

}  // namespace

std::byte* CpuRuntime::allocate(Bytes size, Operation& operation) {
  Lock lock(mutex_);
  // A replay's results must be blocks, whose pages can go to the dropped storage's address.
  if (!operation.replay) {
    await_own_settings(lock, operation);
    if (!session_ || !has_capacity()) return nullptr;
    if (!operation.begun) begin(operation, {}, {});
    if (!operation.bound && size > kLargestUnbound) return nullptr;
  }
  const Bytes rounded = round_up(size, os::page_size());
  operation.peak_allocated = std::max(operation.peak_allocated, operation.allocated + rounded);
  reserve_and_load(lock, operation, rounded);
  await_loads(operation);
  if (!session_ && !operation.replay) return nullptr;  // closed while this thread waited

  std::unique_ptr<PageBlock> block;
  try {
    block = operation.refused
                ? PageBlock::allocate_swapped_out(memory_, rounded, *file_of(*session_))
                : allocate_block(rounded);
  } catch (const SpillError&) {
    throw refusal_of(operation, false);
  }
  const os::Span bytes{block->span().data, size};
  Storage& storage =
      add(std::move(block), bytes, operation.refused ? State::kSwapped : State::kResident);
  if (operation.bound) storages_.note_peak();
  operation.allocated += rounded;
  operation.pinned.push_back({.storage = storage.id(), .allocated = true});
  storage.pin();
  return bytes.data;
}

std::byte* CpuRuntime::allocate_below(Bytes size, const std::string& folder) {
  const Lock lock(mutex_);
  if (!has_capacity()) {
    throw SpillError(
        "ebbtide: the process has as many mappings as vm.max_map_count allows. Raise it, or use "
        "fewer and larger tensors.",
        ENOMEM);
  }
  std::shared_ptr<SpillFile> file = below_.lock();
  if (!file || below_folder_ != folder) {
    std::erase_if(files_, [](const auto& other) { return other.expired(); });
    files_.push_back(below_ = file = std::make_shared<SpillFile>(folder));
    below_folder_ = folder;
  }
  auto block = PageBlock::allocate_swapped_out(memory_, round_up(size, os::page_size()), *file);
  const os::Span bytes{block->span().data, size};
  storages_.set_unmovable(add(std::move(block), bytes, State::kSwapped), UnmovableReason::kMapped);
  return bytes.data;
}

std::unique_ptr<PageBlock> CpuRuntime::allocate_block(Bytes size) {
  for (bool retry = true;; retry = false) {
    try {
      return PageBlock::allocate(memory_, size);
    } catch (const std::system_error& cause) {
      if (!retry) {
        throw BudgetError("ebbtide: the system refused " + format_size(size) + " of RAM (" +
                              cause.what() +
                              "). Raise `ulimit -d`, `ulimit -v` or vm.max_map_count, or run this "
                              "code inside a session with a budget that fits them.",
                          (session_ ? session_->budget().total() : 0) + size);
      }
      memory_.arena.release_idle();
    }
  }
}

// Each storage takes at least one of the process's limited mappings.
bool CpuRuntime::has_capacity() const {
  return storages_.count() < static_cast<std::size_t>(os::max_mappings() / 3);
}

void CpuRuntime::keep(std::span<const Operand> operands) {
  const Lock lock(mutex_);
  for (const Operand& operand : operands) {
    Storage* storage = storages_.find(operand.bytes.data);
    if (storage == nullptr) storage = adopt(operand, false);
    if (storage == nullptr || storage->unmovable == UnmovableReason::kMapped) continue;
    if (session_) session_->trace_free(*storage);
    storages_.set_unmovable(*storage, UnmovableReason::kKept);
  }
}

std::string CpuRuntime::take_disk_failure() {
  const Lock lock(mutex_);
  return std::exchange(disk_failure_, {});
}

void CpuRuntime::reserve_and_load(Lock& lock, Operation& operation, Bytes extra) {
  // The mapping serves it. Libraries index storages in code that would swallow a refusal.
  if (operation.info.peeks && extra == 0) return;
  if (operation.bound && (operation.refused || !find_room(lock, operation, extra))) {
    refuse(operation);
  }
  if (session_ && !operation.refused) load_lent(lock, operation, extra);
  // With no session, as in a forked child, the spill file's mapping serves.
  if (!session_ || operation.refused) return;
  start_loads(operation);
  if (operation.bound && !operation.replay) expect_buffers(operation, extra);
}

// A disk that fails is no worse than none: its error counts only if there is no other way.
bool CpuRuntime::find_room(Lock& lock, Operation& operation, Bytes extra) {
  std::optional<SpillError> failure;
  for (int failures = 0;;) {
    try {
      if (find_room_once(lock, operation, extra)) break;
    } catch (const SpillError& error) {
      if (!session_ || ++failures > 2) throw;
      storages_.finish_if([](const Storage& storage) { return storage.state == State::kLeaving; });
      disk().distrust_beyond(failure ? 0 : storages_.swapped());
      if (!failure) failure = error;
      continue;
    }
    if (!session_ || !disk().trust_again()) return false;
    if (failure) throw SpillError(*failure);
  }
  if (failure) disk_failure_ = failure->what();
  return true;
}

bool CpuRuntime::try_room(Bytes size) try {
  return session_->evictor().make_room(size);
} catch (const SpillError&) {
  return false;
}

// When a library first meets a large operator, it takes buffers faster than the watchdog can evict.
// They may not come, so a lack of room for them refuses nothing.
void CpuRuntime::expect_buffers(const Operation& operation, Bytes extra) {
  if (session_->schedule().on_track() || session_->counts_only_its_own()) return;
  const Bytes buffers = ram_budget().buffers_for(operation.need());
  if (buffers == 0) return;
  std::ignore = try_room(extra + buffers);
  ram_budget().leave_free(buffers);
}

void CpuRuntime::await_loads(Operation& operation) {
  try {
    Runtime::await_loads(operation);
  } catch (const std::system_error&) {
    // The kernel has no memory to give, and the mapping needs none.
    if (watchdog_) watchdog_->alert();
  }
}

void CpuRuntime::prepare(Storage& storage, const Operation& operation, bool writes) {
  Runtime::prepare(storage, operation, writes);
  if (!operation.refused && !operation.info.peeks) pages(storage).populate();
  if (storage.state != State::kSwapped) return;
  if (storage.unmovable == UnmovableReason::kMapped && !storage.lent()) pages(storage).share_view();
  if (watchdog_) watchdog_->alert();
}

void CpuRuntime::after_use(Lock& lock, const Operation& operation, Storage& storage) {
  if (storage.unmovable == UnmovableReason::kMapped)
    memory_.views.drop_pages(pages(storage).span());
  // Nobody watched its address meanwhile, and a kernel from outside the framework may keep it.
  const bool was_used = storage.state != State::kDropped;
  if (was_used && !storage.address_taken && (!operation.info.builtin || storage.lent())) {
    give_address_away(lock, storage, operation.context);
    storages_.expose(storage);
  }
}

// An operator's scratch shows only as it runs. So that the error can name a budget that is
// enough, a harmless operator runs to its end on mappings of the spill file, and fails there.
void CpuRuntime::refuse(Operation& operation) {
  if (!session_) return;
  if (!operation.info.pure || operation.replay || operation.context.worker_thread ||
      operation.need() > (operation.info.rereads ? kMostMeasuredIfReread : kMostMeasured) ||
      disk().throttled() ||
      session_->tier().cap() - storages_.swapped() < storages_.resident() + 2 * operation.need()) {
    throw refusal_of(operation, false);
  }
  if (std::exchange(operation.refused, true)) return;
  // Its arguments go too, which leaves the most room for pages between two sheddings.
  const LiftedPins lifted(*this, operation);
  session_->evictor().evict_all();
  memory_.arena.release_idle();
  watchdog_->alert();
}

BudgetError CpuRuntime::refusal_of(const Operation& operation, bool ran_to_its_end) {
  memory_.views.drop_pages();
  return Runtime::refusal_of(operation, ran_to_its_end);
}

Storage& CpuRuntime::copy_of(Operation* /*operation*/, const Version& version) {
  const os::Span from = version.bytes();
  const Bytes offset = os::address_of(from.data) % kKernelAlignment;
  std::unique_ptr<PageBlock> block = allocate_block(round_up(offset + from.size, os::page_size()));
  const os::Span to = block->span().part(offset, from.size);
  std::memcpy(to.data, from.data, from.size);
  return add(std::move(block), to, State::kResident);
}

void CpuRuntime::load_now(Storage& storage) {
  storages_.load_with(storage, [&] { pages(storage).swap_in(); });
}

}  // namespace ebbtide
