#include "simulator/kernels/footprint.h"

#include <ATen/EmptyTensor.h>

namespace ebbtide::sim {

Span span_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  const uintptr_t first = reinterpret_cast<uintptr_t>(tensor.storage().data()) +
                          tensor.storage_offset() * tensor.itemsize();
  return {reinterpret_cast<const void*>(first),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
}

Footprint::Footprint(const Signature& signature, Values arguments, Values results)
    : kernel{.name = signature.schema.name()} {
  const auto add = [&](const c10::IValue& value, Use use) {
    each_tensor(value, [&](const at::Tensor& tensor) {
      if (!is_on_device(tensor)) return;
      const Span span = span_of(tensor);
      const auto bytes = static_cast<double>(std::min(span.size, tensor.nbytes()));
      if (use != Use::kOverwrite) bytes_read += bytes;
      if (use != Use::kRead) bytes_written += bytes;
      (use == Use::kRead ? kernel.reads : kernel.writes).push_back(span);
    });
  };
  for (size_t index = 0; index < arguments.size(); ++index) {
    add(arguments[index], signature.uses[index]);
  }
  for (size_t index = 0; index < results.size(); ++index) {
    if (signature.schema.returns()[index].alias_info() != nullptr) continue;
    add(results[index], Use::kOverwrite);
  }
}

bool report_strays(const Signature& signature, Values arguments, StreamId stream) {
  // Asking for a mutable pointer may move the bytes.
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (signature.uses[index] == Use::kRead) continue;
    each_tensor(arguments[index], [](const at::Tensor& tensor) {
      if (is_on_device(tensor)) tensor.storage().mutable_data();
    });
  }
  Kernel strays = Footprint(signature, arguments, {}).kernel;
  const auto locked = machine().lock();
  const auto is_sound = [&](Span span) {
    return span.size == 0 || locked->checker().is_live(span);
  };
  std::erase_if(strays.reads, is_sound);
  std::erase_if(strays.writes, is_sound);
  if (strays.reads.empty() && strays.writes.empty()) return false;
  locked->launch(stream, std::move(strays));
  return true;
}

}  // namespace ebbtide::sim
