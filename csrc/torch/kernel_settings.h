#pragma once

#include <ATen/Context.h>

#include <cfenv>

namespace ebbtide {

// The state outside its arguments from which a CPU kernel picks its algorithm or result type.
class KernelSettings {
 public:
  KernelSettings();  // as they are now

  // Some are shared by all threads, so it sets only those that differ.
  void apply() const;

 private:
  int threads_;
  bool grad_mode_;
  bool onednn_;
  bool nnpack_;
  at::Float32Precision matmul_precision_;
  at::Float32Precision conv_precision_;
  caffe2::TypeMeta default_dtype_;
  std::fenv_t floating_point_{};
};

// Likewise for an accelerator's libraries.
class DeviceSettings {
 public:
  DeviceSettings();
  void apply() const;

 private:
  bool cudnn_;
  bool cudnn_benchmark_;
  bool cudnn_deterministic_;
  bool deterministic_;
  bool half_accumulation_;
  at::CuBLASReductionOption half_reduction_;
  at::CuBLASReductionOption bfloat_reduction_;
  at::BlasBackend blas_;
  at::Float32Precision matmul_precision_;
  at::Float32Precision conv_precision_;
};

}  // namespace ebbtide
