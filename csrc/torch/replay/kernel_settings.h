// The state outside its arguments from which a kernel picks its algorithm or result type. Each
// class takes it as it is now, and `apply` sets only what differs.
#pragma once

#include <ATen/Context.h>

#include "replay/thread_team.h"

namespace ebbtide {

// What belongs to the calling thread.
class ThreadSettings {
 public:
  explicit ThreadSettings(bool on_cpu);
  void apply() const;

 private:
  bool grad_mode_;
  std::shared_ptr<const ThreadTeam> team_;  // null for a device's kernel
};

// What all threads share.
class KernelSettings {
 public:
  KernelSettings();
  void apply() const;
  bool operator==(const KernelSettings&) const = default;

 private:
  bool onednn_;
  bool nnpack_;
  at::Float32Precision matmul_precision_;
  at::Float32Precision conv_precision_;
  caffe2::TypeMeta default_dtype_;
};

// Likewise for an accelerator's libraries.
class DeviceSettings {
 public:
  DeviceSettings();
  void apply() const;
  bool operator==(const DeviceSettings&) const = default;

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
