// The state outside its arguments from which a kernel picks its algorithm or result type. Each
// class takes it as it is now, and `apply` sets only what differs.
#pragma once

#include <ATen/Context.h>

#include "replay/settings_gate.h"
#include "replay/thread_team.h"

namespace ebbtide {

// What belongs to the calling thread.
class ThreadSettings {
 public:
  explicit ThreadSettings(bool on_cpu);
  void apply() const;
  bool has_same_team(const ThreadSettings& other) const {
    return team_ == other.team_ || (team_ && other.team_ && *team_ == *other.team_);
  }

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

// All of those, for a kernel that runs later.
class RecordedSettings {
 public:
  explicit RecordedSettings(bool on_cpu);

  // Whether applying them would change what other threads see.
  bool differ() const;
  bool agree_with(const RecordedSettings& other) const {
    return shared_ == other.shared_ && device_ == other.device_ && own_.has_same_team(other.own_);
  }

  class Applied;

 private:
  ThreadSettings own_;
  KernelSettings shared_;
  std::optional<DeviceSettings> device_;
};

// While one lives, those settings hold.
class RecordedSettings::Applied {
 public:
  explicit Applied(const RecordedSettings& settings);
  Applied(const Applied&) = delete;
  Applied& operator=(const Applied&) = delete;
  ~Applied();

 private:
  const RecordedSettings& settings_;
  std::optional<SettingsGate::Pass> pass_;
  std::optional<SettingsGate::Closed> closed_;
  std::optional<RecordedSettings> before_;
};

}  // namespace ebbtide
