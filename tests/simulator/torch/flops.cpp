#include "simulator/torch/flops.h"

#include <ATen/core/Tensor.h>

namespace ebbtide::sim {
namespace {

double elements(const c10::IValue& value) { return static_cast<double>(value.toTensor().numel()); }

double extent(const c10::IValue& value, int64_t dimension) {
  return static_cast<double>(value.toTensor().size(dimension));
}

template <size_t kLeft>
double product_flops(Values arguments, Values /*results*/) {
  return 2 * elements(arguments[kLeft]) * extent(arguments[kLeft + 1], -1);
}

// For each product of the size of the scores. A causal kernel skips half of them.
template <size_t kQuery, size_t kCausal, int kProducts>
double attention_flops(Values arguments, Values /*results*/) {
  const double product = 2 * elements(arguments[kQuery]) * extent(arguments[kQuery + 1], -2);
  return kProducts * product * (arguments[kCausal].toBool() ? 0.5 : 1);
}

// One filter is applied for each element of the output, or if transposed of the input.
double filter_flops(const c10::IValue& positions, const c10::IValue& weight) {
  return 2 * elements(positions) * elements(weight) / std::max(extent(weight, 0), 1.0);
}

double convolution_flops(Values arguments, Values results) {
  return filter_flops(arguments[6].toBool() ? arguments[0] : results[0], arguments[1]);
}

double convolution_backward_flops(Values arguments, Values /*results*/) {
  const c10::List<bool> wanted = arguments[9].toBoolList();
  const int passes = int{wanted.get(0)} + int{wanted.get(1)};
  return passes * filter_flops(arguments[arguments[6].toBool() ? 1 : 0], arguments[2]);
}

}  // namespace

CountFlops flop_counter(std::string_view name) {
  if (name == "aten::mm" || name == "aten::bmm") return &product_flops<0>;
  if (name == "aten::addmm" || name == "aten::addmm_") return &product_flops<1>;
  if (name == "aten::baddbmm" || name == "aten::baddbmm_") return &product_flops<1>;
  if (name == "aten::_scaled_dot_product_flash_attention_for_cpu") return &attention_flops<0, 4, 2>;
  if (name == "aten::_scaled_dot_product_flash_attention_for_cpu_backward") {
    return &attention_flops<1, 7, 5>;
  }
  if (name == "aten::convolution_overrideable") return &convolution_flops;
  if (name == "aten::convolution_backward_overrideable") return &convolution_backward_flops;
  return nullptr;
}

}  // namespace ebbtide::sim
