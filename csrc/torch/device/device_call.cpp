// What a call's arguments say about its needs on the accelerator.
#include "device/device_call.h"

#include "cpu/storages.h"

#include <ATen/Context.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include <algorithm>

namespace ebbtide {
namespace {

// A library may ask for a workspace of many times its arguments.
constexpr Bytes kWorkspaceShare = 8;
constexpr Bytes kLeastWorkspace = 256 * kMiB;
constexpr std::size_t kUsualSizes = 16;
constexpr Bytes kProductWorkspace = 32 * kMiB;  // cuBLAS's

void add_tensor_storages(const at::Tensor& tensor, c10::Device device, Storages& storages) {
  if (!tensor.defined()) return;
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (c10::StorageImpl* storage = impl->unsafe_storage().unsafeGetStorageImpl()) {
    if (storage->device() == device) storages.push_back(storage);
  } else if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(impl)) {
    for (const at::Tensor& part : {coo->indices(), coo->values()})
      add_tensor_storages(part, device, storages);
  } else if (const auto* csr = dynamic_cast<const at::SparseCsrTensorImpl*>(impl)) {
    for (const at::Tensor& part :
         {csr->compressed_indices(), csr->plain_indices(), csr->values()}) {
      add_tensor_storages(part, device, storages);
    }
  }
}

// Floating-point scalars are left out: a learning rate changes in every step, and no size with it.
void digest(const c10::IValue& value, Launch& launch) {
  const auto add_kind = [&](Hash kind) { launch.family = mix(launch.family, kind); };
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    add_kind(static_cast<Hash>(tensor.scalar_type()));
    if (!tensor.is_nested() && tensor.layout() == c10::kStrided) {
      launch.sizes.insert(launch.sizes.end(), tensor.sizes().begin(), tensor.sizes().end());
      for (const std::int64_t stride : tensor.strides()) {
        add_kind(std::min<Hash>(stride, 2));  // whether it is broadcast, or innermost
        launch.signature = mix(launch.signature, stride);
      }
      launch.touched += static_cast<Bytes>(tensor.nbytes());
    }
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) digest(item, launch);
  } else if (value.isString()) {
    add_kind(std::hash<std::string>()(value.toStringRef()));
  } else if (value.isInt()) {
    launch.sizes.push_back(value.toInt());
  } else {
    add_kind(value.isBool() ? 2 + static_cast<Hash>(value.toBool()) : value.isNone() ? 1 : 0);
  }
}

bool is_accelerator(c10::Device device) { return !device.is_cpu() && !device.is_meta(); }

// Fake tensors and wrappers claim a device, so it goes by their storages.
std::optional<c10::Device> first_accelerator(c10::ArrayRef<c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isList()) {
      if (const auto device = first_accelerator(value.toListRef())) return device;
    } else if (value.isTensor() && value.toTensor().defined()) {
      const c10::Storage& storage = value.toTensor().unsafeGetTensorImpl()->unsafe_storage();
      if (storage && is_accelerator(storage.device())) return storage.device();
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::int64_t> elements_asked_for(const OperatorTraits& traits,
                                               c10::ArrayRef<c10::IValue> arguments) {
  const int index = traits.size_argument;
  if (index < 0 || !arguments[index].isIntList()) return std::nullopt;
  double count = 1;
  for (const c10::IValue& size : arguments[index].toListRef()) {
    count *= static_cast<double>(size.toInt());
  }
  return static_cast<std::int64_t>(std::clamp(count, 0.0, 0x1p50));
}

void add_storages(const c10::IValue& value, c10::Device device, Storages& storages) {
  if (value.isTensor()) {
    add_tensor_storages(value.toTensor(), device, storages);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) add_storages(item, device, storages);
  }
}

bool involves(const TorchDevice& device, c10::ArrayRef<c10::IValue> arguments) {
  return std::ranges::any_of(arguments, [&](const c10::IValue& value) {
    if (value.isTensor()) return value.toTensor().defined() && device.is(value.toTensor().device());
    if (value.isDevice()) return device.is(value.toDevice());
    return value.isList() && involves(device, value.toListRef());
  });
}

std::optional<c10::Device> accelerator_of_result(c10::ArrayRef<c10::IValue> arguments) {
  const auto* named = std::ranges::find_if(arguments, &c10::IValue::isDevice);
  if (named == arguments.end()) return first_accelerator(arguments);
  const c10::Device device = named->toDevice();
  if (!is_accelerator(device) || !c10::impl::hasDeviceGuardImpl(device.type())) return std::nullopt;
  return device.has_index() ? device : c10::impl::getDeviceGuardImpl(device.type())->getDevice();
}

os::Span foreign_source_of_copy(const OperatorTraits& traits,
                                c10::ArrayRef<c10::IValue> arguments) {
  if (traits.non_blocking_argument < 0) return {};
  const at::Tensor& source = arguments[traits.writes ? 1 : 0].toTensor();
  if (!source.is_cpu() || !source.has_storage() || source.storage().resizable() ||
      !source.is_contiguous())
    return {};
  const auto item = static_cast<Bytes>(source.itemsize());
  return bytes_of(*source.storage().unsafeGetStorageImpl())
      .part(source.storage_offset() * item, source.numel() * item);
}

Launch describe_launch(const OperatorTraits& traits, c10::ArrayRef<c10::IValue> arguments,
                       bool has_result) {
  Launch launch{.family = mix(traits.info.kind, has_result ? 1 : 0), .kernel = {}};
  launch.sizes.reserve(kUsualSizes);
  for (const c10::IValue& value : arguments) digest(value, launch);
  launch.signature = mix(launch.signature, launch.family);
  for (const std::int64_t size : launch.sizes) launch.signature = mix(launch.signature, size);
  if (traits.oom_changes_algorithm) {
    // A search for the fastest algorithm runs out of memory on purpose, and is not repeatable.
    if (!at::globalContext().benchmarkCuDNN()) launch.risk = Launch::Risk::kChangesAlgorithm;
    launch.guess = kWorkspaceShare * launch.touched + kLeastWorkspace;
    return launch;
  }
  // A custom operator may draw random numbers, or change anything else, whatever its schema says.
  if (traits.writes || !traits.info.builtin) launch.risk = Launch::Risk::kChangesArguments;
  const bool has_self =
      !arguments.empty() && arguments[0].isTensor() && arguments[0].toTensor().defined();
  const Bytes item = has_self ? static_cast<Bytes>(arguments[0].toTensor().itemsize()) : 4;
  launch.guess = item * elements_asked_for(traits, arguments).value_or(0);
  if (!traits.in_place_elementwise) launch.guess = std::max(launch.guess, launch.touched);
  if (traits.writes && traits.multiplies) launch.guess += kProductWorkspace;
  // The source of a copy to another device seldom needs room, and can make it in a retry.
  if (!has_result && launch.risk == Launch::Risk::kNone) launch.guess = 0;
  return launch;
}

}  // namespace ebbtide
