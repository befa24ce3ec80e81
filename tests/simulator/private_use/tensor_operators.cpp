// The operators that make, view and resize tensors, or move their bytes without computing.
#include <ATen/Dispatch_v2.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/Load.h>
#include <torch/library.h>

#include "simulator/private_use/backend.h"

namespace ebbtide::sim {
namespace {

void check_options(std::optional<c10::Device> where, std::optional<bool> pinned) {
  TORCH_CHECK(!where || where->index() <= 0, "there is no ", *where, "; use sim:0");
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
}

at::Tensor make_empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                      std::optional<at::Layout> /*layout*/, std::optional<c10::Device> where,
                      std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  check_options(where, pinned);
  return at::detail::empty_generic(sizes, device_allocator(), c10::DispatchKeySet(kDispatchKey),
                                   c10::dtype_or_default(type), format);
}

at::Tensor make_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                        std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                        std::optional<c10::Device> where, std::optional<bool> pinned) {
  check_options(where, pinned);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(),
                                           c10::DispatchKeySet(kDispatchKey),
                                           c10::dtype_or_default(type));
}

void grow_to_fit(const at::Tensor& tensor, at::IntArrayRef sizes, int64_t offset,
                 at::IntArrayRef strides = {}) {
  if (c10::multiply_integers(sizes) == 0) return;
  const size_t size =
      strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, tensor.itemsize(), offset)
                      : at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), offset);
  if (size > tensor.storage().nbytes()) resize_storage(tensor.storage(), size);
}

const at::Tensor& resize_tensor(const at::Tensor& self, at::IntArrayRef sizes,
                                std::optional<at::MemoryFormat> format) {
  if (self.sizes() != sizes) {
    grow_to_fit(self, sizes, self.storage_offset());
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  TORCH_CHECK(storage.device_type() == kDeviceType, "a tensor on sim cannot take a storage on ",
              storage.device());
  c10::TensorImpl& tensor = *self.unsafeGetTensorImpl();
  tensor.set_storage_keep_dtype(std::move(storage));
  grow_to_fit(self, sizes, offset, strides);
  tensor.set_storage_offset(offset);
  strides.empty() ? tensor.set_sizes_contiguous(sizes)
                  : tensor.set_sizes_and_strides(sizes, strides);
  return self;
}

at::Tensor& set_nothing(at::Tensor& self) {
  return set_storage(self, {c10::Storage::use_byte_size_t(), 0, device_allocator(), true}, 0, {0},
                     {});
}

at::Scalar read_scalar(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "an empty tensor has no item");
  alignas(16) std::array<std::byte, 16> bytes{};
  machine()->copy(current_stream(), Direction::kDeviceToHost, bytes.data(), self.const_data_ptr(),
                  self.itemsize(), Blocking::kYes);
  at::Scalar value;
  AT_DISPATCH_V2(self.scalar_type(), "item",
                 AT_WRAP([&] { value = c10::load<scalar_t>(bytes.data()); }),
                 AT_EXPAND(AT_ALL_TYPES_AND_COMPLEX), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES),
                 at::kBool, at::kHalf, at::kBFloat16);
  return value;
}

void record_tensor_stream(at::Tensor& self, c10::Stream stream) {
  device_allocator()->recordStream(self.storage().data_ptr(), stream);
}

// For kernels that look only at sizes and strides.
void borrow_cpu_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace

void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr fresh = storage.allocator()->allocate(size);
  machine()->copy(current_stream(), Direction::kDeviceToDevice, fresh.get(), storage.data(),
                  std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

void register_tensor_operators() {
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", kDispatchKey, __FILE__, __LINE__);
  aten.impl("empty.memory_format", TORCH_FN(make_empty));
  aten.impl("empty_strided", TORCH_FN(make_strided));
  aten.impl("resize_", TORCH_FN(resize_tensor));
  aten.impl("set_", TORCH_FN(set_nothing));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  aten.impl("copy_", TORCH_FN(copy_tensor));
  aten.impl("_local_scalar_dense", TORCH_FN(read_scalar));
  aten.impl("record_stream", TORCH_FN(record_tensor_stream));
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real",
                           "view_as_complex", "set_.source_Storage", "set_.source_Tensor",
                           "is_set_to", "_efficientzerotensor", "_fused_sdp_choice"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&borrow_cpu_kernel>());
  }
}

}  // namespace ebbtide::sim
