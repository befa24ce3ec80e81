#include "replay/kernel_settings.h"

#include <c10/core/GradMode.h>

namespace ebbtide {
namespace {

constexpr auto kOneDnn = at::Float32Backend::MKLDNN;
constexpr auto kCuda = at::Float32Backend::CUDA;

at::Float32Precision precision(at::Float32Backend backend, at::Float32Op op) {
  return at::globalContext().float32Precision(backend, op);
}

// An operator's precision follows its backend's unless it is set, so that is tried first.
void set_precision(at::Float32Backend backend, at::Float32Op op, at::Float32Precision wanted) {
  for (const at::Float32Precision value : {at::Float32Precision::NONE, wanted}) {
    if (precision(backend, op) == wanted) return;
    at::globalContext().setFloat32Precision(backend, op, value);
  }
}

}  // namespace

ThreadSettings::ThreadSettings(bool on_cpu)
    : grad_mode_(c10::GradMode::is_enabled()), team_(on_cpu ? ThreadTeam::current() : nullptr) {}

void ThreadSettings::apply() const {
  c10::GradMode::set_enabled(grad_mode_);
  if (team_) team_->apply();
}

KernelSettings::KernelSettings()
    : onednn_(at::globalContext().userEnabledMkldnn()),
      nnpack_(at::globalContext().userEnabledNNPACK()),
      matmul_precision_(precision(kOneDnn, at::Float32Op::MATMUL)),
      conv_precision_(precision(kOneDnn, at::Float32Op::CONV)),
      default_dtype_(c10::get_default_dtype()) {}

void KernelSettings::apply() const {
  at::Context& context = at::globalContext();
  if (context.userEnabledMkldnn() != onednn_) context.setUserEnabledMkldnn(onednn_);
  if (context.userEnabledNNPACK() != nnpack_) context.setUserEnabledNNPACK(nnpack_);
  set_precision(kOneDnn, at::Float32Op::MATMUL, matmul_precision_);
  set_precision(kOneDnn, at::Float32Op::CONV, conv_precision_);
  if (c10::get_default_dtype() != default_dtype_) c10::set_default_dtype(default_dtype_);
}

DeviceSettings::DeviceSettings()
    : cudnn_(at::globalContext().userEnabledCuDNN()),
      cudnn_benchmark_(at::globalContext().benchmarkCuDNN()),
      cudnn_deterministic_(at::globalContext().deterministicCuDNN()),
      deterministic_(at::globalContext().deterministicAlgorithms()),
      half_accumulation_(at::globalContext().allowFP16AccumulationCuBLAS()),
      half_reduction_(at::globalContext().allowFP16ReductionCuBLAS()),
      bfloat_reduction_(at::globalContext().allowBF16ReductionCuBLAS()),
      blas_(at::globalContext().blasPreferredBackend()),
      matmul_precision_(precision(kCuda, at::Float32Op::MATMUL)),
      conv_precision_(precision(kCuda, at::Float32Op::CONV)) {}

void DeviceSettings::apply() const {
  using Reduction = at::CuBLASReductionOption;
  const auto reduced = [](Reduction option) {
    return option == Reduction::AllowReducedPrecisionWithSplitK;
  };
  const auto split = [](Reduction option) {
    return option != Reduction::DisallowReducedPrecisionDisallowSplitK;
  };
  at::Context& context = at::globalContext();
  const DeviceSettings now;
  if (now.cudnn_ != cudnn_) context.setUserEnabledCuDNN(cudnn_);
  if (now.cudnn_benchmark_ != cudnn_benchmark_) context.setBenchmarkCuDNN(cudnn_benchmark_);
  if (now.cudnn_deterministic_ != cudnn_deterministic_)
    context.setDeterministicCuDNN(cudnn_deterministic_);
  if (now.deterministic_ != deterministic_)
    context.setDeterministicAlgorithms(deterministic_, context.deterministicAlgorithmsWarnOnly());
  if (now.half_accumulation_ != half_accumulation_)
    context.setAllowFP16AccumulationCuBLAS(half_accumulation_);
  if (now.half_reduction_ != half_reduction_)
    context.setAllowFP16ReductionCuBLAS(reduced(half_reduction_), split(half_reduction_));
  if (now.bfloat_reduction_ != bfloat_reduction_)
    context.setAllowBF16ReductionCuBLAS(reduced(bfloat_reduction_), split(bfloat_reduction_));
  if (now.blas_ != blas_) context.setBlasPreferredBackend(blas_);
  set_precision(kCuda, at::Float32Op::MATMUL, matmul_precision_);
  set_precision(kCuda, at::Float32Op::CONV, conv_precision_);
}

RecordedSettings::RecordedSettings(bool on_cpu)
    : own_(on_cpu), device_(on_cpu ? std::nullopt : std::optional(DeviceSettings())) {}

bool RecordedSettings::differ() const {
  return shared_ != KernelSettings() || (device_ && *device_ != DeviceSettings());
}

RecordedSettings::Applied::Applied(const RecordedSettings& settings) : settings_(settings) {
  if (settings.device_) {
    pass_.emplace();
    if (settings.differ()) closed_.emplace();
  }
  before_.emplace(!settings.device_);
  settings.own_.apply();
  settings.shared_.apply();
  if (settings.device_) settings.device_->apply();
}

// Where nothing was changed, a difference is what another thread has set meanwhile.
RecordedSettings::Applied::~Applied() {
  if (!before_) return;
  if (before_->device_ && before_->device_ != settings_.device_) before_->device_->apply();
  before_->own_.apply();
  if (before_->shared_ != settings_.shared_) before_->shared_.apply();
}

}  // namespace ebbtide
