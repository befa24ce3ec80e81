#include "kernel_settings.h"

#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>

namespace ebbtide {
namespace {

at::Float32Precision precision(at::Float32Op op) {
  return at::globalContext().float32Precision(at::Float32Backend::MKLDNN, op);
}

// An operator's precision follows its backend's unless it is set, so that is tried first.
void set_precision(at::Float32Op op, at::Float32Precision wanted) {
  for (const at::Float32Precision value : {at::Float32Precision::NONE, wanted}) {
    if (precision(op) == wanted) return;
    at::globalContext().setFloat32Precision(at::Float32Backend::MKLDNN, op, value);
  }
}

}  // namespace

KernelSettings::KernelSettings()
    : threads_(at::get_num_threads()),
      grad_mode_(c10::GradMode::is_enabled()),
      onednn_(at::globalContext().userEnabledMkldnn()),
      nnpack_(at::globalContext().userEnabledNNPACK()),
      matmul_precision_(precision(at::Float32Op::MATMUL)),
      conv_precision_(precision(at::Float32Op::CONV)),
      default_dtype_(c10::get_default_dtype()) {
  std::fegetenv(&floating_point_);
}

void KernelSettings::apply() const {
  at::Context& context = at::globalContext();
  if (at::get_num_threads() != threads_) at::set_num_threads(threads_);
  c10::GradMode::set_enabled(grad_mode_);
  if (context.userEnabledMkldnn() != onednn_) context.setUserEnabledMkldnn(onednn_);
  if (context.userEnabledNNPACK() != nnpack_) context.setUserEnabledNNPACK(nnpack_);
  set_precision(at::Float32Op::MATMUL, matmul_precision_);
  set_precision(at::Float32Op::CONV, conv_precision_);
  if (c10::get_default_dtype() != default_dtype_) c10::set_default_dtype(default_dtype_);
  std::fesetenv(&floating_point_);
}

}  // namespace ebbtide
