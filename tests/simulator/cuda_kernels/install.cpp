// Puts the emulator under torch's CUDA back end, once that has started.
#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/library.h>

#include "simulator/cuda/context.h"
#include "simulator/cuda_kernels/cuda_kernel.h"

namespace ebbtide::sim {
namespace {

void follow_allocator(const c10::cuda::CUDACachingAllocator::TraceEntry& entry) {
  using Entry = c10::cuda::CUDACachingAllocator::TraceEntry;
  const Span block{reinterpret_cast<void*>(entry.addr_), entry.size_};
  if (entry.action_ == Entry::ALLOC) machine()->begin_block(block);
  if (entry.action_ != Entry::FREE_COMPLETED) return;
  // A block may be freed while another device is current.
  auto* const stream = static_cast<cudaStream_t>(entry.stream_);
  const StreamId owner = stream == nullptr ? static_cast<StreamId>(entry.device_) : id_of(stream);
  machine()->end_block(owner, block);
}

// The others make, view or resize tensors, or read one number, with plain calls of the runtime.
bool launches_kernels(const c10::OperatorHandle& op) {
  const Signature signature(op);
  if (!signature.schema.name().starts_with("aten::")) return false;
  if (signature.name == "copy_") return true;
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CUDA)) return false;
  for (const c10::Argument& result : signature.schema.returns()) {
    if (result.alias_info() != nullptr && !result.alias_info()->isWrite()) return false;
  }
  return !signature.is({"empty", "empty_strided", "resize_", "set_", "record_stream",
                        "_local_scalar_dense", "is_set_to", "_fused_sdp_choice"});
}

struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace
}  // namespace ebbtide::sim

extern "C" __attribute__((visibility("default"))) void sim_install_cuda() {
  namespace sim = ebbtide::sim;
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker(&sim::follow_allocator);
  sim::NoWarnings quiet;  // of overriding kernels
  const c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  auto& aten =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !sim::launches_kernels(*op)) continue;
    aten.impl(c10::toString(name).c_str(),
              torch::CppFunction::makeFromBoxedFunctor(std::make_unique<sim::CudaKernel>(*op)));
  }
}
