#include "simulator/kernels/rms_norm.h"

#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>

#include <numeric>

namespace ebbtide::sim {
namespace {

at::Tensor widened(const c10::IValue& value) {
  return value.toTensor().to(at::toOpMathType(value.toTensor().scalar_type()));
}

bool is_given(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

at::Tensor row_means(const at::Tensor& tensor, const c10::IValue& row_shape) {
  std::vector<int64_t> dimensions(row_shape.toIntVector().size());
  std::iota(dimensions.begin(), dimensions.end(), -std::ssize(dimensions));
  return tensor.mean(dimensions, /*keepdim=*/true);
}

}  // namespace

void rms_norm(c10::Stack& stack) {
  const at::Tensor input = widened(stack[0]);
  const double epsilon =
      stack[3].toOptional<double>().value_or(std::numeric_limits<float>::epsilon());
  const at::Tensor scale = row_means(input.square(), stack[1]).add(epsilon).rsqrt();
  const at::Tensor normal = input.mul(scale);
  const at::Tensor result = is_given(stack[2]) ? normal.mul(stack[2].toTensor()) : normal;
  stack = {result.to(stack[0].toTensor().scalar_type()).contiguous(), scale};
}

void rms_norm_backward(c10::Stack& stack) {
  const at::Tensor outer = widened(stack[0]);
  const at::Tensor scale = stack[3].toTensor();
  const at::Tensor normal = widened(stack[1]).mul(scale);
  const at::Tensor weight = is_given(stack[4]) ? stack[4].toTensor() : at::Tensor();
  const at::Tensor inner = weight.defined() ? outer.mul(weight) : outer;
  const at::Tensor input = inner.sub(normal.mul(row_means(inner.mul(normal), stack[2]))).mul(scale);
  stack = {input.to(stack[1].toTensor().scalar_type()).contiguous(),
           weight.defined() ? outer.mul(normal).sum_to_size(weight.sizes()).to(weight.scalar_type())
                            : at::Tensor()};
}

}  // namespace ebbtide::sim
