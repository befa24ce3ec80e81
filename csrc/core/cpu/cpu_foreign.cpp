// Memory that the runtime did not allocate: adopting it in place, or else making room for it.
#include "cpu/cpu_runtime.h"

namespace ebbtide {

Storage* CpuRuntime::adopt(const Operand& operand, bool whole) {
  if (operand.bytes.size < 2 * os::page_size()) return nullptr;  // it may hold no whole page
  const auto is_mapped = [&] {
    return !residency_.overlaps(operand.bytes) && os::maps_file_privately(operand.bytes);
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

// Memory that is left alone still counts once it is touched, and an operator would touch a weight
// that is mapped from a file faster than the watchdog can evict. So it is faulted in beforehand.
void CpuRuntime::admit_foreign(const Operand& operand) {
  if (operand.touched.size < kMiB || operand.touched.size > session_->budget().total()) return;
  const os::Span pages = os::whole_pages(operand.touched);
  const Bytes absent = os::absent_bytes(pages);
  if (absent < kMiB || !session_->mover().make_room(absent)) return;
  memory_.arena.set_cap(session_->budget().limit() - absent);
  os::try_fault_in(pages, operand.writes ? os::Access::kReadWrite : os::Access::kRead);
  session_->budget().measure();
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
