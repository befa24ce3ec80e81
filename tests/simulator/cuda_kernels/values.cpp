#include "simulator/cuda_kernels/values.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include "simulator/kernels/aliases.h"
#include "simulator/kernels/host_kernels.h"

// From the OpenMP runtime that torch has loaded. It affects only the calling thread.
extern "C" [[gnu::weak, gnu::visibility("default")]] void omp_set_num_threads(int);

namespace ebbtide::sim {
namespace {

// CUDA computes these in float32 from 16-bit inputs, and some take or give both types. The CPU's
// 16-bit kernels take only one, and its products are slow.
bool computes_in_float(const Signature& signature) {
  for (const std::string_view part : {"conv", "softmax", "_norm", "attention"}) {
    if (signature.name.find(part) != std::string_view::npos) return !signature.listwise;
  }
  return signature.is({"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"});
}

// What CUDA saves for a backward pass may be padded, or have another shape than the CPU's.
void store(at::Tensor target, at::Tensor computed) {
  if (target.numel() == computed.numel()) {
    target.copy_(computed.reshape(target.sizes()));
    return;
  }
  target.zero_();
  if (target.numel() == 0 || computed.numel() == 0 || computed.dim() > target.dim()) return;
  while (computed.dim() < target.dim()) computed = computed.unsqueeze(-1);
  for (int64_t dimension = 0; dimension < target.dim(); ++dimension) {
    const int64_t common = std::min(target.size(dimension), computed.size(dimension));
    target = target.narrow(dimension, 0, common);
    computed = computed.narrow(dimension, 0, common);
  }
  target.copy_(computed);
}

void store(const Call& call, Aliases& aliases, c10::IValue& result, const c10::IValue& computed) {
  if (result.isTensorList()) {
    for (size_t index = 0; index < result.toListRef().size(); ++index) {
      store(aliases.of(result.toListRef()[index].toTensor()),
            computed.toListRef()[index].toTensor());
    }
  } else if (!result.isTensor()) {
    if (call.signature.data_dependent) result = computed;
  } else if (result.toTensor().defined() && computed.isTensor() && computed.toTensor().defined()) {
    if (call.signature.data_dependent && result.toTensor().sizes() != computed.toTensor().sizes()) {
      result = aliases.adopt(computed.toTensor());
    } else {
      store(aliases.of(result.toTensor()), computed.toTensor());
    }
  }
}

// Changes the last bit of each number, as another order of rounding might.
void nudge(const at::Tensor& tensor) {
  if (!is_on_device(tensor) || !tensor.is_floating_point()) return;
  const Span span = span_of(tensor);
  for (size_t at = 0; at < span.size; at += tensor.itemsize()) span.bytes()[at] ^= std::byte{1};
}

}  // namespace

void compute_results(const Call& call, Results results) {
  Aliases aliases(call.device, call.stream);
  c10::Stack computed = aliases.of(call.arguments);
  const OnHost host(call.stream);
  // The last few elements of each thread's share would round differently, which no GPU's do.
  const int threads = at::get_num_threads();
  if (call.signature.pointwise) omp_set_num_threads(1);
  const auto restore = c10::make_scope_exit([&] { omp_set_num_threads(threads); });
  compute_on_host(call.op, call.signature, computed, call.seed, computes_in_float(call.signature));
  aliases.apply_resizes();
  for (size_t index = 0; index < results.size(); ++index) {
    if (call.is_new(index)) store(call, aliases, results[index], computed[index]);
    if (call.corrupted) each_tensor(results[index], &nudge);
  }
}

void spoil_updated_arguments(const Call& call) {
  for (size_t index = 0; index < call.arguments.size(); ++index) {
    if (call.signature.uses[index] != Use::kUpdate) continue;
    each_tensor(call.arguments[index], [&](const at::Tensor& tensor) {
      if (!is_on_device(tensor) || !tensor.is_non_overlapping_and_dense()) return;
      const Span span = span_of(tensor);
      machine()->fill(call.stream, span, kPoison);
    });
  }
}

}  // namespace ebbtide::sim
