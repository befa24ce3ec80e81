#include "backends/cpu/ram_budget.h"

#include <algorithm>
#include <utility>

namespace ebbtide {
namespace {

// For what grows between two measurements: code pages, BLAS buffers, Python's objects, and pages
// touched through the spill file's mappings.
constexpr Bytes kBaseHeadroom = 20 * kMiB;
constexpr Bytes kHeadroomPerThread = 2 * kMiB;

// Larger, because mappings count in full before they are touched, and a malloc past it fails.
constexpr Bytes kBaseDataHeadroom = 80 * kMiB;
constexpr Bytes kDataHeadroomPerThread = 10 * kMiB;

// For one large product, MKL has been seen to take 15 MiB a thread, and a fifth of the operands.
constexpr Bytes kBuffersPerThread = 16 * kMiB;

// An operator that needs the code's room leaves nothing to evict when its own code faults back.
constexpr Bytes kReturningCode = 32 * kMiB;
// Code and the heap are released again only once they have grown by this much.
constexpr Bytes kRegrowth = 8 * kMiB;

// With more room than this, scratch is not worth watching for.
constexpr Bytes kRoomForAnyScratch = 1 * kGiB;

// For the heap and the stacks of new threads, whose C libraries end the process if they get none.
constexpr Bytes kAddressHeadroom = 32 * kMiB;

constexpr Bytes kLeastExplained = 16 * kMiB;

}  // namespace

Bytes RamBudget::buffers_for(Bytes need) const {
  const Bytes size = std::min(need / 4, kBuffersPerThread * threads_);
  return size < kBaseHeadroom / 2 ? 0 : size;
}

void RamBudget::leave_free(Bytes size) {
  if (size > left_free_) shrink_arena_for(left_free_ = size);
}

bool RamBudget::release_code(bool or_refuse) {
  if (!os::features().code_release || process_->counts_whole_mappings()) return false;
  if (!or_refuse && (unclaimed_with_code_ ||
                     storages().swapped() + storages().dropped() < BudgetModel::kShortageForCode)) {
    return false;
  }
  const Bytes before = files_.unclaimed(process_->read());
  if (unclaimed_with_code_ && before < unclaimed_without_code_ + kRegrowth) return false;
  unclaimed_with_code_ = std::max(unclaimed_with_code_.value_or(0), before);
  os::release_code();
  unclaimed_without_code_ = files_.unclaimed(process_->read());
  returning_code_ =
      or_refuse ? std::clamp<Bytes>(before - unclaimed_without_code_, 0, kReturningCode) : 0;
  measure();
  return true;
}

void RamBudget::trim_heap() {
  os::trim_heap();
  measure();
  overhead_when_trimmed_ = anonymous_overhead();
}

void RamBudget::relieve_files() {
  measure_if_stale();
  if (files_.relieve(*process_, use_)) measure();
}

void RamBudget::release_files() {
  try {
    files_.release(*process_);
  } catch (const std::bad_alloc&) {
    // The caller is short of memory already, and says so in its own way.
  }
  census_.expire();  // a refusal may follow
  measure();
}

void RamBudget::release_if_short() {
  const auto is_short = [&] { return limit() < storages().resident() - storages().leaving(); };
  if (is_short()) release_code(true);
  if (is_short() && anonymous_overhead() >= overhead_when_trimmed_ + kRegrowth) trim_heap();
}

ScratchBook::Running& RamBudget::running(const Operation& operation) {
  if (!heap_at_first_operator_) heap_at_first_operator_ = anonymous_overhead();
  return scratch_.enter(operation, anonymous_overhead(),
                        total() - use_.resident < kRoomForAnyScratch);
}

void RamBudget::set_aside(const Operation& operation, Bytes size) {
  ScratchBook::Running* const running = scratch_.find(operation);
  if (running != nullptr && std::exchange(running->set_aside, size) != size) set_limit();
}

Bytes RamBudget::end_scratch(const Operation& operation) {
  const ScratchBook::Running* const running = scratch_.find(operation);
  if (running == nullptr) return 0;
  const bool had_scratch = running->has_grown() || running->set_aside > 0;
  if (had_scratch) measure();
  const Bytes kept = anonymous_overhead() - running->overhead_before;
  scratch_.end(operation, anonymous_overhead());
  if (had_scratch) set_limit();
  return kept;
}

bool RamBudget::has_addresses_for(Bytes size) const {
  return !address_limit_ || process_->read().addresses + size + kAddressHeadroom <= *address_limit_;
}

BudgetError RamBudget::lack_of_addresses(const Operation& operation, Bytes size) const {
  const Bytes tensors = storages().resident() + storages().swapped() + storages().dropped();
  return {"ebbtide: this process's `ulimit -v` of " + format_size(address_limit_.value_or(0)) +
              " is too small. " + operation.info.name + " needs " + format_size(size) +
              " more of addresses, and " + format_size(process_->read().addresses) +
              " are taken, " + format_size(tensors) +
              " of them by tensors. A tensor keeps its addresses while it is swapped or dropped, "
              "so no budget helps.\nRaise that limit, or limit memory with `ulimit -d` or a "
              "cgroup instead.",
          total() + size};
}

void RamBudget::end_step(bool /*planned*/) {
  left_free_ = 0;
  returning_code_ = 0;
  measure();
  lowest_overhead_ = overhead();
}

Bytes RamBudget::needed_headroom() const {
  const Bytes returned =
      std::clamp<Bytes>(unclaimed_ - unclaimed_without_code_, 0, returning_code_);
  return kBaseHeadroom + kHeadroomPerThread * threads_ + surprise_ + returning_code_ - returned;
}

void RamBudget::measure_fully() {
  views_.drop_pages();
  measure();
}

void RamBudget::release_overhead() {
  views_.drop_pages();
  if (!process_) return;
  trim_heap();
  if (binds_whole_process_) release_files();
}

RamBudget::Words RamBudget::words() const {
  Words words{.tier = "RAM",
              .below = "disk",
              .whole = "the process",
              .overhead = "code, other objects and small tensors",
              .out_of_memory = "DefaultCPUAllocator: can't allocate memory"};
  if (bound_by_data_limit_) {
    words.obstacle = " under this process's `ulimit -d`";
    words.remedy = "Raise that limit";
  }
  return words;
}

// A foreign storage takes memory only as far as it has been touched, and a mapped file takes it
// without being a storage.
void RamBudget::recount(BytesByReason& left_alone, Framework& framework) {
  const auto entry = left_alone.find(kForeignMemory);
  const Bytes size = entry != left_alone.end() ? entry->second : 0;
  const Bytes resident =
      std::min(census_.count(framework, size, overhead(), use_).total, overhead());
  if (size > 0 || resident >= kLeastExplained / 4) left_alone[kForeignMemory] = resident;
}

std::string RamBudget::explain(const BytesByReason& stuck) const {
  std::string text;
  const auto& files = census_.last().by_file;
  const auto largest = std::ranges::max_element(files, {}, [](auto& file) { return file.second; });
  if (largest != files.end() && largest->second >= kLeastExplained) {
    text += " Of that, " + format_size(largest->second) + " is the mapped file " + largest->first +
            ", whose pages are in use by an operator, were changed in a private mapping, or are "
            "locked.";
  }
  if (stuck.contains(kTooManyStorages) && stuck.at(kTooManyStorages) >= kLeastExplained) {
    text += " With vm.max_map_count at " + std::to_string(os::max_mappings()) + ", only " +
            std::to_string(storages().count()) +
            " storages can be managed: raise it, or use fewer and larger tensors.";
  } else if (text.empty() && growth_in_step() >= kLeastExplained) {
    text += " What cannot be moved has grown by " + format_size(growth_in_step()) +
            " in this step. Tensors under 64 KiB are part of it.";
  }
  return text;
}

BytesByReason RamBudget::break_down(Bytes overhead) const {
  Bytes code = unclaimed_;
  for (const auto& [file, size] : census_.last().by_file) code -= size;
  code = std::clamp<Bytes>(code, 0, overhead);
  const Bytes at_first = std::min(heap_at_first_operator_.value_or(kUnlimited), overhead - code);
  return {{"libraries' code", code},
          {"imports, and objects from before the first large tensor", at_first},
          {"later objects and small tensors", overhead - code - at_first}};
}

void RamBudget::measure() {
  if (!process_) return;
  const auto [use, held] = arena_.with_held([&](Bytes bytes) {
    const MemoryUse all = process_->read();
    return std::pair(process_->counts_whole_mappings() ? without_files(all, bytes) : all, bytes);
  });
  measured_at_ = now();
  use_ = use;
  peak_ = std::max(peak_, use.resident);
  measured_overhead_ = std::max<Bytes>(use.resident - held, 0);
  unclaimed_ = files_.unclaimed(use);
  released_code_ =
      unclaimed_with_code_ ? std::max<Bytes>(*unclaimed_with_code_ - unclaimed_, 0) : 0;
  unclaimed_without_code_ = std::min(unclaimed_without_code_, unclaimed_);
  overhead_when_trimmed_ = std::min(overhead_when_trimmed_, anonymous_overhead());
  scratch_.observe(anonymous_overhead());
  files_.set_budget(total());
  address_limit_ = os::address_limit();
  data_limit_ = os::data_limit();
  // A block in flight is read-only, which hides it from this count.
  data_overhead_ = storages().idle() ? use.data - held : std::max(data_overhead_, use.data - held);
  set_limit();
  lowest_overhead_ = std::min(lowest_overhead_, overhead());
}

// Where the kernel's count of files' pages means nothing, the budget covers only the blocks' own.
// Parting the two is slow, so it is done when something other than the arena has changed the sum.
MemoryUse RamBudget::without_files(MemoryUse use, Bytes held) {
  if (std::abs(use.resident - held - rest_when_parted_) >= kRegrowth) {
    rest_when_parted_ = use.resident - held;
    file_part_ = use.resident - ProcessMemory::anonymous();
  }
  use.file_backed -= files_.unclaimed(use);
  use.resident += use.file_backed - file_part_;
  return use;
}

void RamBudget::set_limit() {
  const Bytes taken = scratch_.taken(anonymous_overhead());
  const BudgetModel model{.kind = BudgetModel::Kind::kRam,
                          .overhead = measured_overhead_ - taken,
                          .fixed_headroom = needed_headroom(),
                          .released_code = released_code_};
  const Bytes data_room = data_limit_
                              ? *data_limit_ - kBaseDataHeadroom -
                                    kDataHeadroomPerThread * threads_ - (data_overhead_ - taken)
                              : kUnlimited;
  bound_by_data_limit_ = data_room < std::min(model.limit(total()), storage_cap());
  update({.model = model,
          .ceiling = total(),
          .reserved = use_.resident,
          .other_limit = data_room,
          .set_aside = scratch_.set_aside()});
  shrink_arena_for(left_free_);
}

void RamBudget::measure_if_stale() {
  // No faster than this can the rest of the process fill the room that is left.
  constexpr double kFastestGrowth = 10.0 * kGiB;
  const Seconds safe = static_cast<double>(limit() - storages().resident()) / kFastestGrowth;
  if (now() - measured_at_ > std::clamp(safe, 0.0005, 0.02)) measure();
}

void RamBudget::restart() {
  high_water_mark_ = process_->high_water_mark();
  peak_ = 0;
  lowest_overhead_ = kUnlimited;
  scratch_.forget_running();
  take_lowest_limit();
}

Bytes RamBudget::take_peak() {
  // The kernel misses no spike, but it speaks for this period only if its record was broken in it.
  const Bytes mark = process_->high_water_mark();
  if (mark > std::exchange(high_water_mark_, mark)) {
    peak_ = std::max(peak_, mark);
    // A spike that ate most of the headroom will come again in the next step.
    const Bytes excess = mark - (total() - kBaseHeadroom / 2);
    if (excess > 0) surprise_ = std::min(surprise_ + excess, total() / 16);
    if (excess > 0) scratch_.watch_again();
  }
  return std::exchange(peak_, 0);
}

}  // namespace ebbtide
