#include "backends/cpu/unmanaged_inputs.h"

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

void UnmanagedInputs::admit(Operation& operation, const Operand& operand) {
  const bool dense = !operation.info.sparing && operand.touched.size > 0;
  if ((dense && try_fault_in(operation, operand)) || !is_file_near_budget(operand.bytes)) return;
  // It is too large, or only parts of it are read. The watchdog releases pages as the operator
  // goes.
  const os::Span pages = os::whole_pages(operand.bytes);
  if (!operand.writes)
    context_.memory().files.begin_use(&operation, pages, MappedFiles::Use::kRead);
  context_.budget().measure();
  context_.budget().relieve_files();
  watchdog_.alert();
  if (picks_few_rows(operation.info)) return;
  operation.scratch.most =
      std::max(operation.scratch.most, std::min(pages.size, kRoomForStreaming));
}

bool UnmanagedInputs::is_file_near_budget(os::Span bytes) {
  const os::Span pages = os::whole_pages(bytes);
  const RamBudget& budget = context_.budget();
  return pages.size >= kLeastStreamed && budget.binds_whole_process() &&
         !budget.process().counts_whole_mappings() &&
         budget.total() - budget.reserved() <= 2 * pages.size &&
         context_.memory().files.holds(pages);
}

bool UnmanagedInputs::try_fault_in(const Operation& operation, const Operand& operand) {
  RamBudget& budget = context_.budget();
  MappedFiles& files = context_.memory().files;
  if (operand.touched.size < kMiB) return true;
  if (operand.touched.size > budget.total()) return false;
  const os::Span pages = os::whole_pages(operand.touched);
  budget.relieve_files();
  files.begin_use(&operation, pages, MappedFiles::Use::kWhole);
  const Bytes absent = os::absent_bytes(pages);
  if (absent < kMiB) return true;
  if (!context_.session->try_room(absent)) {
    files.end_use(&operation, pages);
    return false;
  }
  budget.shrink_arena_for(absent);
  os::try_fault_in(pages, operand.writes ? os::Access::kReadWrite : os::Access::kRead);
  budget.measure();
  return true;
}

}  // namespace ebbtide
