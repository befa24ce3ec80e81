#include "replay/capture.h"

#include <ATen/MapAllocator.h>
#include <ATen/SavedTensorHooks.h>
#include <Python.h>
#include <c10/core/AutogradState.h>

#include <algorithm>
#include <bit>

#include "cpu/allocator.h"
#include "cpu/storages.h"
#include "device/device_storages.h"
#include "replay/operator_replay.h"

namespace ebbtide {
namespace {

// torch.autograd.Function runs `forward` with both kinds of gradient off; no_grad only one.
bool in_custom_forward() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && !state.get_fw_grad_mode() && !state.get_inference_mode();
}

// False for memory that `from_blob` only points to, as it does for NumPy and DLPack: its real
// owner may free it while the storage lives.
bool owns_its_memory(const c10::DataPtr& pointer) {
  static const c10::DeleterFnPtr callback = c10::InefficientStdFunctionContext::makeDataPtr(
                                                nullptr, [](void*) {}, c10::kCPU)
                                                .get_deleter();
  return pointer.get_context() != nullptr && pointer.get_deleter() != callback &&
         pointer.get_deleter() != &c10::detail::deleteNothing;
}

// Another process may write it at any time.
bool is_shared(const c10::DataPtr& pointer) {
  const at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(pointer);
  return mapping != nullptr &&
         (mapping->flags() & (at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM)) != 0;
}

PyTypeObject* parameter_type = nullptr;

// The caller holds the tensor, and so its Python object. Reading that one's type needs no GIL.
bool is_weight(const at::Tensor& tensor) {
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  if (base.requires_grad()) return base.is_leaf();
  PyObject* object = base.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  return object != nullptr && parameter_type != nullptr &&
         PyType_IsSubtype(Py_TYPE(object), parameter_type) != 0;
}

bool fills_every_row(const c10::Stack& arguments) {
  if (!arguments[2].isTensor()) return true;
  const at::Tensor& rows = arguments[0].toTensor();
  const at::Tensor& ends = arguments[2].toTensor();
  return rows.dim() == 2 && arguments[1].toTensor().dim() == 3 && ends.dim() == 1 &&
         ends.numel() > 0 && ends.is_cpu() && ends.scalar_type() == at::kInt &&
         ends.const_data_ptr<int>()[(ends.numel() - 1) * ends.stride(0)] == rows.size(0);
}

// A replay may run on another thread, and cuDNN's search for the fastest algorithm is per thread.
bool convolves_repeatably(const c10::Stack& arguments) {
  const at::Context& context = at::globalContext();
  const bool transposed = arguments[6].toBool();
  return !context.benchmarkCuDNN() &&
         (!transposed || context.deterministicCuDNN() || context.deterministicAlgorithms());
}

bool can_repeat(const Repeatable& how, const c10::Stack& arguments, const TorchDevice* device) {
  const c10::DeviceType type = device != nullptr ? device->id().type() : c10::kCPU;
  const c10::DispatchKey dense = c10::computeDispatchKey(std::nullopt, std::nullopt, type);
  const c10::DispatchKeySet autocast =
      c10::getAutocastRelatedKeySetFromBackend(c10::toBackendComponent(dense));
  if (how.obeys_autocast && !c10::impl::tls_is_dispatch_keyset_excluded(autocast)) return false;
  if (how.fills_noise && !arguments[4].toBool()) return false;  // not in training
  if (device == nullptr) return how.on_cpu && (!how.grouped || fills_every_row(arguments));
  return how.on_device && (!how.convolves || convolves_repeatably(arguments));
}

// The operator and its kind of arguments. Sizes count only roughly, so that batches of changing
// length need few proofs, and numbers not at all, since many are sizes too.
Hash signature_of(const OperatorTraits& traits, const OperatorReplay::Arguments& arguments,
                  Bytes results) {
  Hash signature = mix(traits.info.kind, std::bit_width<std::uint64_t>(results) / 2);
  for (const OperatorReplay::TensorArgument& tensor : arguments.tensors) {
    signature = mix(mix(signature, tensor.argument), tensor.layout.kind());
    signature = mix(signature, static_cast<Hash>(tensor.layout.dtype().toScalarType()));
  }
  for (const c10::IValue& other : arguments.others) {
    if (other.isString()) signature = mix(signature, std::hash<std::string>()(other.toStringRef()));
    signature = mix(signature, other.isBool() ? 2 + static_cast<Hash>(other.toBool())
                                              : static_cast<Hash>(other.isNone()));
  }
  return signature;
}

// Takes the tensors out of a call's arguments.
class Dismantler {
 public:
  Dismantler(const OperatorTraits& traits, const Repeatable& how, Recording& recording,
             TorchDevice* device)
      : traits_(traits), how_(how), recording_(recording) {
    arguments_.device = device;
  }

  std::optional<OperatorReplay::Arguments> dismantle(c10::Stack stack) && {
    for (int argument = 0; argument < std::ssize(stack); ++argument) {
      c10::IValue& value = stack[argument];
      if (value.isList() && !value.isIntList()) {
        c10::impl::GenericList list = value.toList().copy();
        for (int item = 0; item < static_cast<int>(list.size()); ++item) {
          if (!take(list.get(item), argument, item)) return std::nullopt;
          if (is_tensor(list.get(item))) list.set(item, c10::IValue());
        }
        value = list;
      } else if (!take(value, argument, -1)) {
        return std::nullopt;
      } else if (is_tensor(value) || value.isGenerator()) {
        value = c10::IValue();
      }
    }
    // A replay gives each output memory of its own.
    std::ranges::sort(outputs_);
    const auto is_read = [&](const c10::StorageImpl* output) {
      return std::ranges::count(reads_, output) > 0;
    };
    if (std::ranges::adjacent_find(outputs_) != outputs_.end() ||
        std::ranges::any_of(outputs_, is_read))
      return std::nullopt;
    arguments_.others = std::move(stack);
    return std::move(arguments_);
  }

 private:
  static bool is_tensor(const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined();
  }

  bool take(const c10::IValue& value, int argument, int item) {
    if (!is_tensor(value)) return true;
    const at::Tensor& tensor = value.toTensor();
    if (!TensorLayout::describes(tensor)) return false;
    // Beside a device's tensors, one on the CPU is a scalar, or else the source of a copy.
    const TorchDevice* device = arguments_.device;
    const bool on_device = device != nullptr && device->is(tensor.device());
    if (!on_device && !(tensor.is_cpu() && (device == nullptr || tensor.dim() == 0))) return false;
    auto& taken = arguments_.tensors.emplace_back(
        OperatorReplay::TensorArgument{argument, item, TensorLayout(tensor), {}});
    if (traits_.data_arguments.empty()) return true;
    recording_.in_graph = recording_.in_graph || tensor.requires_grad();

    c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
    const c10::DataPtr& pointer = pointer_of(&storage);
    os::Span bytes = bytes_of(storage);
    if (bytes.data == nullptr && bytes.size > 0) return false;
    if (how_.output_argument >= 0)
      (argument == how_.output_argument ? outputs_ : reads_).push_back(&storage);
    if (argument == how_.output_argument) {
      taken.source = OperatorReplay::Output{bytes.size};
      if (!as_device_operand(&storage, false)) return on_device && bytes.size < Engine::kSmallest;
      ++recording_.outputs;
      return dense_part(*tensor.unsafeGetTensorImpl(), bytes).size == bytes.size;
    }
    const bool changed = how_.in_place && argument == how_.changed_argument;
    if (bytes.size < smallest_in_ram && !as_device_operand(&storage, false)) {
      // Its copy would be of the bytes after the call.
      if (changed && how_.output_argument >= 0) return false;
      if (on_device) {
        taken.source = DeviceSnapshot{bytes, nullptr};
      } else {
        taken.source = Snapshot(bytes);
      }
      return !on_device || bytes.size == 0 || device->allocated(pointer);
    }
    if (device != nullptr) {
      const std::optional<Operand> operand = as_device_operand(&storage, false);
      if (!operand) return false;
      bytes = operand->bytes;
    }
    const bool foreign = device == nullptr && !is_managed(pointer);
    if (foreign && (!owns_its_memory(pointer) || is_shared(pointer))) return false;
    std::vector<Recording::Input>& inputs = recording_.inputs;
    auto input = std::ranges::find(inputs, bytes.data,
                                   [](const Recording::Input& known) { return known.bytes.data; });
    if (input == inputs.end()) {
      input = inputs.insert(input, {.bytes = bytes, .foreign = foreign});
      arguments_.foreign.push_back(foreign ? tensor.storage() : c10::Storage());
    }
    input->viewed += static_cast<Bytes>(tensor.nbytes());
    input->activation = !(tensor.requires_grad() && tensor.is_leaf());
    input->overwritten = input->overwritten || changed || (how_.fills_noise && argument == 1);
    input->weight =
        input->weight || (device == nullptr && is_weight(tensor) && !has_external_view(&storage));
    taken.source = static_cast<std::size_t>(input - inputs.begin());
    return input->bytes.size == bytes.size;
  }

  const OperatorTraits& traits_;
  const Repeatable& how_;
  Recording& recording_;
  OperatorReplay::Arguments arguments_;
  std::vector<const c10::StorageImpl*> outputs_;
  std::vector<const c10::StorageImpl*> reads_;  // only if it may have outputs
};

}  // namespace

void set_parameter_type(PyObject* type) { parameter_type = reinterpret_cast<PyTypeObject*>(type); }

// torch.func.grad and vjp build their graph on wrappers that no hook sees. Their only mark down
// here is that they forbid saved-tensor hooks.
bool in_functional_grad() { return !at::SavedTensorDefaultHooks::is_enabled(); }

bool in_forward_pass() { return c10::GradMode::is_enabled() || in_custom_forward(); }

std::optional<Recording> capture(const OperatorTraits& traits, c10::Stack arguments,
                                 std::span<const Operand> results, const RngUse* rng_use,
                                 TorchDevice* device) {
  if (!traits.repeatable || results.empty() || UnwatchedExtension::active()) return std::nullopt;
  const Repeatable& how = *traits.repeatable;
  if (!can_repeat(how, arguments, device)) return std::nullopt;
  Recording recording{.replay = nullptr,
                      .defines = how.defines,
                      .in_graph = in_custom_forward() || in_functional_grad()};
  for (const Operand& result : results) {
    recording.results.push_back(result.bytes);
    if (result.touched.size == result.bytes.size) continue;
    if (!how.in_place) return std::nullopt;
    recording.defines = Recording::Defines::kWhatWasDefined;
  }
  if (how.fills_noise) {
    const at::Tensor& noise = arguments[1].toTensor();
    const auto filled = as_operand(noise.storage().unsafeGetStorageImpl(), true);
    if (!filled || !noise.is_contiguous() ||
        std::cmp_not_equal(noise.nbytes(), filled->bytes.size) ||
        noise.numel() != arguments[0].toTensor().numel()) {
      return std::nullopt;
    }
    recording.results.push_back(filled->bytes);
  }
  auto parts = Dismantler(traits, how, recording, device).dismantle(std::move(arguments));
  if (!parts) return std::nullopt;
  if (how.generator >= 0 || how.uses_default_rng) {
    if (rng_use != nullptr) parts->generator = rng_use->generator();
    if (!parts->generator) return std::nullopt;
  }
  if (how.output_argument >= 0 && recording.outputs < recording.results.size()) {
    recording.defines = Recording::Defines::kWhatWasDefined;
  }
  for (Recording::Input& input : recording.inputs) {
    input.activation = input.activation && recording.in_graph;
  }
  if (how.defines != Recording::Defines::kNothing) {
    recording.signature = signature_of(traits, *parts, os::total_size(recording.results));
  }
  recording.replay = std::make_unique<OperatorReplay>(traits, how, std::move(*parts));
  return recording;
}

}  // namespace ebbtide
