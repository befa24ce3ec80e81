// Memory that the runtime did not allocate: adopting it in place, or else making room for it.
#include "backends/cpu/cpu_backend.h"
#include "base/log.h"

namespace ebbtide {
namespace {

// What an operator may map of a file between two of the watchdog's releases.
constexpr Bytes kRoomForStreaming = 64 * kMiB;
constexpr Bytes kLeastStreamed = 8 * kMiB;

// The framework runs these a few rows at a time, where it can.
bool picks_few_rows(const OperatorInfo& info) {
  return info.name == "aten::embedding" || info.name == "aten::index_select" ||
         info.name == "aten::index";
}

}  // namespace

Storage* CpuRuntime::adopt(const Operand& operand, bool whole) {
  if (operand.bytes.size < 2 * os::page_size()) return nullptr;  // it may hold no whole page
  const auto is_mapped = [&] {
    return !storages_.overlaps(operand.bytes) && os::maps_file_privately(operand.bytes);
  };
  // A storage moves whole, so a mapped table of which operators read only a little is left alone.
  if (whole && has_capacity() && operand.bytes.size <= session_->budget().total() &&
      framework_.take_over_part(operand, is_mapped)) {
    return &add_adopted(PageBlock::adopt_mapped(memory_, operand.bytes), operand.bytes);
  }
  if (!framework_.take_over(operand, has_capacity())) return nullptr;
  return &add_adopted(PageBlock::adopt(memory_, operand.bytes), operand.bytes);
}

Storage& CpuRuntime::add_adopted(std::unique_ptr<PageBlock> block, os::Span bytes) {
  Storage& storage = add(std::move(block), bytes, State::kResident);
  storage.facts.born = 0;
  storage.counted = !session_ || !session_->counts_only_its_own();
  return storage;
}

void CpuRuntime::admit_foreign(Operation& operation, const Operand& operand) {
  const bool dense = !operation.info.sparing && operand.touched.size > 0;
  if (dense && try_fault_in(operation, operand)) return;
  const os::Span pages = os::whole_pages(operand.bytes);
  if (!is_file_near_budget(pages)) return;
  // It is too large, or only parts of it are read. The watchdog releases pages as the operator
  // goes.
  if (!operand.writes) memory_.files.begin_use(&operation, pages, MappedFiles::Use::kRead);
  ram_budget().measure();
  ram_budget().relieve_files();
  if (watchdog_) watchdog_->alert();
  if (picks_few_rows(operation.info)) return;
  operation.scratch.most =
      std::max(operation.scratch.most, std::min(pages.size, kRoomForStreaming));
}

bool CpuRuntime::streams_from_file(os::Span bytes) {
  const Lock lock(mutex_);
  return session_ && session_->watching() && is_file_near_budget(os::whole_pages(bytes));
}

bool CpuRuntime::is_file_near_budget(os::Span pages) {
  return pages.size >= kLeastStreamed && binds_whole_process() &&
         !ram_budget().process().counts_whole_mappings() &&
         session_->budget().total() - session_->budget().reserved() <= 2 * pages.size &&
         memory_.files.holds(pages);
}

// The watchdog may be slow to get a core, so code that reads one swapped storage after another,
// such as torch.save, gives back the pages of the last itself.
void CpuRuntime::before_raw_access() noexcept try {
  if (!watchdog_) return;
  watchdog_->alert();
  if (!binds_whole_process() || !session_->watching()) return;
  ram_budget().measure();
  ram_budget().relieve_files();
} catch (const std::exception& error) {
  log_debug("could not release mapped pages: ", error.what());
}

// Memory that is left alone still counts once it is touched, and an operator would touch a weight
// that is mapped from a file faster than the watchdog can evict. So it is faulted in beforehand.
bool CpuRuntime::try_fault_in(const Operation& operation, const Operand& operand) {
  if (operand.touched.size < kMiB) return true;
  if (operand.touched.size > session_->budget().total()) return false;
  const os::Span pages = os::whole_pages(operand.touched);
  ram_budget().relieve_files();
  memory_.files.begin_use(&operation, pages, MappedFiles::Use::kWhole);
  const Bytes absent = os::absent_bytes(pages);
  if (absent < kMiB) return true;
  if (!try_room(absent)) {
    memory_.files.end_use(&operation, pages);
    return false;
  }
  memory_.arena.set_cap(session_->budget().limit() - absent);
  os::try_fault_in(pages, operand.writes ? os::Access::kReadWrite : os::Access::kRead);
  session_->budget().measure();
  return true;
}

bool CpuRuntime::let_go(Storage& storage) {
  PageBlock& block = pages(storage);
  if (!block.mapped()) return block.adopted() && block.restore_foreign();
  if (auto extent = block.leave_mapping(inside_ && session_ ? file_of(*session_) : nullptr)) {
    orphans_.emplace_back(block.span(), std::move(*extent));
  }
  return true;
}

void CpuRuntime::free_orphans() {
  orphans_.remove_if([](const auto& orphan) { return !os::is_mapped(orphan.first); });
}

}  // namespace ebbtide
