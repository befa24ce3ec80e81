#include "rows/describe_rows.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/core/Reduction.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include "device/device_call.h"
#include "dispatch/regions.h"

namespace ebbtide {
namespace {

using Role = RowArgument::Role;

// A longer last dimension is cut too, where the operator allows.
constexpr std::int64_t kWidestPointwiseLine = 1 << 20;
// A device's reduction splits a tensor of over 2 GiB, and must leave each part enough lines.
constexpr Bytes kWidestReducedLine = kMiB;

// Whether its elements lie in the order of its dimensions. A dimension of size 1 counts only where
// `sizes` has one too, since there its stride decides a pointwise result's.
bool is_row_major(const at::Tensor& tensor, c10::IntArrayRef sizes = {}) {
  std::int64_t extent = 1;
  for (std::int64_t back = 1; back <= tensor.dim(); ++back) {
    const bool counts =
        tensor.size(-back) > 1 || (back <= std::ssize(sizes) && sizes[sizes.size() - back] == 1);
    if (!counts || tensor.stride(-back) == 0) continue;
    if (tensor.stride(-back) < extent) return false;
    extent = tensor.stride(-back) * tensor.size(-back);
  }
  return tensor.suggest_memory_format() == c10::MemoryFormat::Contiguous;
}

// It may be contiguous all the same, by the stride of a dimension of size 1.
bool has_usual_strides(const at::Tensor& tensor) {
  return tensor.strides() == c10::IntArrayRef(c10::contiguous_strides(tensor.sizes()));
}

class Describer {
 public:
  Describer(const RowTraits& traits, c10::ArrayRef<c10::IValue> values)
      : traits_(traits), values_(values) {}

  std::optional<DescribedCall> describe() && {
    call_.traits = &traits_;
    call_.others = values_.vec();
    if (!take_tensors() || !makes_plain_result() || !describe_kind()) return std::nullopt;
    if (!traits_.only_places()) merge_leading_dimensions();
    if (call_.shape.empty() || c10::multiply_integers(call_.shape) < 2) return std::nullopt;
    call_.key = key();
    const Bytes scratch = whole_scratch();
    return DescribedCall{std::move(call_), std::move(tensors_), device_, scratch};
  }

 private:
  // None if it has no such argument.
  c10::IValue value(std::string_view name) const {
    const int index = traits_.argument(name);
    return index >= 0 ? values_[index] : c10::IValue();
  }

  bool take_tensors() {
    device_ = accelerator_of_result(values_).value_or(c10::Device(c10::kCPU));
    call_.on_cpu = device_.is_cpu();
    for (int index = 0; index < std::ssize(values_); ++index) {
      const c10::IValue& each = values_[index];
      if (each.isTensorList() && traits_.kind != RowTraits::Kind::kJoin) return false;
      for (const c10::IValue& item : each.isTensorList() ? each.toListRef() : c10::ArrayRef(each)) {
        if (!item.isTensor() || !item.toTensor().defined()) continue;
        const at::Tensor& tensor = item.toTensor();
        const bool here =
            tensor.device() == device_ || (tensor.is_cpu() && tensor.dim() == 0 && !traits_.copies);
        if (!here || !TensorLayout::describes(tensor) || tensor.numel() == 0 ||
            tensor.is_complex()) {
          return false;
        }
        tensors_.push_back(tensor);
        call_.arguments.push_back({.index = index, .layout = TensorLayout(tensor)});
        call_.others[index] = c10::IValue();
      }
    }
    return true;
  }

  bool makes_plain_result() const {
    const c10::IValue layout = value("layout");
    const c10::IValue device = value("device");
    const c10::IValue format = value("memory_format");
    return (layout.isNone() || layout.toLayout() == c10::kStrided) &&
           (device.isNone() || device.toDevice().type() == device_.type()) &&
           !value("pin_memory").toOptional<bool>().value_or(false) &&
           (format.isNone() || format.toMemoryFormat() <= c10::MemoryFormat::Preserve);
  }

  bool describe_kind() {
    switch (traits_.kind) {
      case RowTraits::Kind::kPointwise:
        return describe_pointwise();
      case RowTraits::Kind::kLoss:
      case RowTraits::Kind::kLossBackward:
        return describe_loss();
      case RowTraits::Kind::kJoin:
        return describe_join();
      case RowTraits::Kind::kPad:
        return describe_pad();
      case RowTraits::Kind::kZeros:
        return describe_zeros();
      default:
        return describe_along_line();
    }
  }

  void set_sizes(c10::IntArrayRef sizes, bool has_last_dimension) {
    call_.has_last_dimension = has_last_dimension;
    call_.width = has_last_dimension ? sizes.back() : 1;
    call_.shape.assign(sizes.begin(), sizes.end() - (has_last_dimension ? 1 : 0));
    call_.leading_sizes = call_.shape;
  }

  void set_result(c10::ScalarType dtype, std::int64_t width) {
    call_.results = {{c10::scalarTypeToTypeMeta(dtype), width, call_.has_last_dimension}};
  }

  c10::ScalarType likely_dtype() const {
    if (value("dtype").isInt()) return value("dtype").toScalarType();
    if (value("half_to_float").toOptional<bool>().value_or(false)) return at::kFloat;
    const auto item = [](const at::Tensor& each) { return each.dim() > 0 ? each.itemsize() : 0; };
    const bool pointwise = traits_.kind == RowTraits::Kind::kPointwise && !traits_.in_place;
    return (pointwise ? std::ranges::max(tensors_, {}, item) : tensors_.front()).scalar_type();
  }

  bool describe_pointwise() {
    at::DimVector sizes;
    for (const at::Tensor& tensor : tensors_) {
      if (!at::are_expandable(sizes, tensor.sizes())) return false;
      sizes = at::infer_size_dimvector(sizes, tensor.sizes());
    }
    if (sizes.empty() ||
        (traits_.in_place && tensors_.front().sizes() != c10::IntArrayRef(sizes))) {
      return false;
    }
    const std::int64_t count = c10::multiply_integers(sizes);
    set_sizes(sizes, sizes.back() < count && sizes.back() <= kWidestPointwiseLine);
    set_result(likely_dtype(), call_.width);

    call_.flat = true;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const at::Tensor& tensor = tensors_[i];
      if (!is_row_major(tensor, sizes) || !keeps_strides(tensor)) return false;
      call_.flat &= tensor.numel() == 1 || (tensor.numel() == count && tensor.is_contiguous());
      const std::int64_t last = call_.has_last_dimension && tensor.dim() > 0 ? tensor.size(-1) : 1;
      if (tensor.numel() == last) {
        call_.arguments[i].role = Role::kWhole;
        continue;
      }
      Dims expanded = call_.shape;
      if (call_.has_last_dimension) expanded.push_back(last);
      call_.arguments[i].layout.expand(expanded);
    }
    return !call_.on_cpu || call_.flat || agrees_in_any_loop();
  }

  // Whether the result's strides are known, although this argument's are unusual.
  bool keeps_strides(const at::Tensor& tensor) {
    if (!tensor.is_contiguous() || has_usual_strides(tensor) || traits_.in_place) return true;
    const c10::IValue format = value("memory_format");
    if (traits_.copies &&
        (format.isNone() || format.toMemoryFormat() == c10::MemoryFormat::Preserve)) {
      call_.result_strides.assign(tensor.strides().begin(), tensor.strides().end());
    }
    return traits_.rounds_once;
  }

  // A block may turn a broadcast argument into a scalar, which is then not rounded to the result's
  // type first.
  bool agrees_in_any_loop() const {
    const auto is_exact = [](const at::Tensor& tensor) {
      return tensor.numel() == 1 || tensor.is_floating_point() || tensor.scalar_type() == at::kBool;
    };
    const c10::IValue alpha = value("alpha");
    return traits_.rounds_once && (alpha.isNone() || alpha.toScalar().equal(1)) &&
           (traits_.copies || std::ranges::all_of(tensors_, is_exact));
  }

  bool describe_along_line() {
    const at::Tensor& self = tensors_.front();
    const c10::IValue dim = value("dim");
    const bool listed = dim.isIntList() && dim.toListRef().size() == 1;
    if (self.dim() < 2 || !(listed || dim.isInt())) return false;
    const std::int64_t along = (listed ? dim.toListRef().front() : dim).toInt();
    if (along != -1 && along != self.dim() - 1) return false;
    call_.others[traits_.argument("dim")] =
        listed ? c10::IValue(std::vector<std::int64_t>{-1}) : c10::IValue(-1);

    set_sizes(self.sizes(), true);
    const auto has_same_lines = [&](const at::Tensor& tensor) {
      return tensor.dim() == self.dim() && is_row_major(tensor) &&
             tensor.sizes().slice(0, self.dim() - 1) == c10::IntArrayRef(call_.shape);
    };
    if (!std::ranges::all_of(tensors_, has_same_lines)) return false;
    set_result(likely_dtype(), call_.width);

    if (traits_.kind == RowTraits::Kind::kSoftmax) {
      // That of attention takes its strides from a pointwise operator.
      return traits_.argument("dtype") < 0 || has_usual_strides(self);
    }
    if (traits_.kind == RowTraits::Kind::kIndexed) {
      const std::int64_t picks = value("index").toTensor().size(-1);
      if (traits_.argument("sparse_grad") >= 0) call_.results.front().width = picks;
      // A device's threads race for an element that is picked twice.
      return traits_.argument("sparse_grad") >= 0 || picks == 1;
    }
    call_.results.front().width = 1;
    return call_.width > 1 && self.stride(-1) == 1 && std::ranges::count(self.strides(), 0) == 0 &&
           (call_.on_cpu ||
            call_.width * static_cast<Bytes>(self.itemsize()) <= kWidestReducedLine);
  }

  bool describe_loss() {
    const at::Tensor self = value("self").toTensor();
    const at::Tensor target = value("target").toTensor();
    if (self.dim() != 2 || target.dim() != 1 || target.size(0) != self.size(0) ||
        target.scalar_type() != at::kLong || !is_row_major(self)) {
      return false;
    }
    set_sizes(self.sizes(), true);
    const bool forward = traits_.kind == RowTraits::Kind::kLoss;
    const bool reduces = value("reduction").toInt() != at::Reduction::None;
    set_result(self.scalar_type(), forward ? 1 : call_.width);
    for (RowArgument& argument : call_.arguments) {
      const std::string& name = traits_.op.schema().arguments()[argument.index].name();
      if (name == "self" && !forward) argument.role = Role::kShape;
      if (name == "weight" || name == "total_weight" || (name == "grad_output" && reduces)) {
        argument.role = Role::kWhole;
      } else if (name == "grad_output" && argument.layout.sizes() != target.sizes()) {
        return false;
      }
      // The kernel may fuse a class's weight into its sum, which one column of terms cannot show.
      if (name == "weight" && forward && reduces) return false;
    }
    return true;
  }

  // Returns -1 if it is out of range.
  int placed_dimension(std::int64_t rank) const {
    const std::int64_t dim = value("dim").toInt();
    return dim >= -rank && dim < rank ? static_cast<int>((dim + rank) % rank) : -1;
  }

  bool set_placed(c10::IntArrayRef sizes, c10::ScalarType dtype) {
    if (sizes.empty() || std::ranges::min(sizes) <= 0 || c10::isComplexType(dtype)) return false;
    set_sizes(sizes,
              sizes.back() < c10::multiply_integers(sizes) && sizes.back() <= kWidestPointwiseLine);
    set_result(dtype, call_.width);
    const auto fits = [&](const RowArgument& piece) {
      Dims own(piece.layout.sizes().begin(), piece.layout.sizes().end());
      if (own.size() != sizes.size() || piece.layout.dtype() != dtype ||
          piece.start + own[call_.placed_along] > sizes[call_.placed_along]) {
        return false;
      }
      own[call_.placed_along] = sizes[call_.placed_along];
      return c10::IntArrayRef(own) == sizes;
    };
    const auto is_plain = [&](const at::Tensor& each) {
      return each.device() == device_ && is_row_major(each);
    };
    return std::ranges::all_of(call_.arguments, fits) && std::ranges::all_of(tensors_, is_plain);
  }

  bool describe_join() {
    if (tensors_.empty()) return false;
    const std::int64_t rank = tensors_.front().dim();
    const int dim = call_.placed_along = placed_dimension(rank + (traits_.adds_dimension ? 1 : 0));
    std::int64_t length = 0;
    for (RowArgument& piece : call_.arguments) {
      if (dim < 0 || std::ssize(piece.layout.sizes()) != rank) return false;
      if (traits_.adds_dimension) piece.layout.unsqueeze(dim);
      piece.start = std::exchange(length, length + piece.layout.sizes()[dim]);
    }
    const c10::IntArrayRef first = call_.arguments.front().layout.sizes();
    Dims sizes(first.begin(), first.end());
    sizes[dim] = length;
    return set_placed(sizes, tensors_.front().scalar_type());
  }

  bool describe_pad() {
    const std::vector<std::int64_t> sizes = value("input_sizes").toIntVector();
    const int dim = call_.placed_along = placed_dimension(std::ssize(sizes));
    RowArgument& piece = call_.arguments.front();
    const std::int64_t rank = tensors_.front().dim() + (traits_.adds_dimension ? 1 : 0);
    if (dim < 0 || rank != std::ssize(sizes)) return false;
    const auto position = [&](std::string_view name) {
      const std::int64_t index = value(name).toInt();
      return index < 0 ? index + sizes[dim] : index;
    };
    if (traits_.adds_dimension) {
      piece.layout.unsqueeze(dim);
      piece.start = position("index");
    } else {
      piece.start = std::clamp<std::int64_t>(position("start"), 0, sizes[dim]);
      const std::int64_t length = std::min(position("end"), sizes[dim]) - piece.start;
      if (value("step").toInt() != 1 || length != piece.layout.sizes()[dim]) return false;
    }
    return piece.start >= 0 && set_placed(sizes, tensors_.front().scalar_type());
  }

  // Outside a backward pass, zeros are mostly a buffer that something is about to fill.
  bool describe_zeros() {
    const at::Tensor like = tensors_.empty() ? at::Tensor() : tensors_.front();
    const bool sized = traits_.argument("size") >= 0;
    if (!in_backward_pass() || (!sized && !has_usual_strides(like))) return false;
    tensors_.clear();
    call_.arguments.clear();
    const c10::ScalarType usual =
        like.defined() ? like.scalar_type() : c10::get_default_dtype_as_scalartype();
    return set_placed(sized ? value("size").toIntVector() : like.sizes().vec(),
                      value("dtype").toOptional<c10::ScalarType>().value_or(usual));
  }

  void merge_leading_dimensions() {
    Dims& shape = call_.shape;
    for (int dim = static_cast<int>(shape.size()) - 2; dim >= 0; --dim) {
      const auto allows = [&](const RowArgument& argument) {
        return argument.role == Role::kWhole || argument.layout.can_merge(dim);
      };
      if (!std::ranges::all_of(call_.arguments, allows)) continue;
      for (RowArgument& argument : call_.arguments) {
        if (argument.role != Role::kWhole) argument.layout.merge(dim);
      }
      shape[dim] *= shape[dim + 1];
      shape.erase(shape.begin() + dim + 1);
    }
  }

  // Kernels copy what they need contiguous, or in another type.
  Bytes whole_scratch() const {
    const RowTraits::Kind kind = traits_.kind;
    const c10::ScalarType result = likely_dtype();
    const std::string& name = traits_.info.name;
    Bytes scratch = 0;
    for (const at::Tensor& tensor : tensors_) {
      const bool needs_contiguous =
          kind == RowTraits::Kind::kSoftmax || kind == RowTraits::Kind::kLoss;
      const bool casts =
          call_.on_cpu && !traits_.copies && tensor.is_floating_point() &&
          (kind == RowTraits::Kind::kPointwise || kind == RowTraits::Kind::kReduction);
      if (name == "aten::logsumexp" || (needs_contiguous && !tensor.is_contiguous())) {
        scratch += static_cast<Bytes>(tensor.nbytes());
      } else if (casts && (tensor.scalar_type() != result ||
                           (name == "aten::mean" && tensor.itemsize() < 4))) {
        scratch +=
            tensor.numel() * std::max<Bytes>(static_cast<Bytes>(c10::elementSize(result)), 4);
      }
    }
    return scratch;
  }

  // A scalar's value is left out, since a temperature or a count of tokens may change in each step.
  Hash key() const {
    Hash key = mix(mix(traits_.info.kind, call_.width), call_.shape.size());
    key = mix(mix(key, call_.flat ? 1 : 0), call_.on_cpu ? at::get_num_threads() : 0);
    key = mix(key, static_cast<Hash>(c10::get_default_dtype_as_scalartype()));
    if (traits_.only_places()) return key;
    for (const RowArgument& argument : call_.arguments) {
      const TensorLayout& layout = argument.layout;
      key = mix(mix(key, argument.index), static_cast<Hash>(argument.role));
      key = mix(mix(key, static_cast<Hash>(layout.dtype().toScalarType())), layout.kind());
      const bool has_line =
          argument.role != Role::kWhole && layout.sizes().size() > call_.shape.size();
      if (has_line) key = mix(mix(key, layout.sizes().back()), layout.strides().back());
    }
    const std::vector<c10::Argument>& declared = traits_.op.schema().arguments();
    for (std::size_t i = 0; i < declared.size(); ++i) {
      const c10::IValue& other = call_.others[i];
      const c10::TypePtr& type = declared[i].type();
      const auto optional = type->cast<c10::OptionalType>();
      const bool scalar =
          (optional ? optional->getElementType() : type)->kind() == c10::TypeKind::NumberType;
      key = mix(key,
                std::hash<std::string>()(other.isString() ? other.toStringRef() : other.tagKind()));
      if (other.isBool()) key = mix(key, other.toBool() ? 1 : 0);
      if (other.isInt() && !scalar) key = mix(key, other.toInt());
    }
    return key;
  }

  const RowTraits& traits_;
  const c10::ArrayRef<c10::IValue> values_;
  RowCall call_;
  std::vector<at::Tensor> tensors_;
  c10::Device device_ = c10::kCPU;
};

}  // namespace

std::optional<DescribedCall> describe_rows(const RowTraits& traits,
                                           c10::ArrayRef<c10::IValue> arguments) {
  return Describer(traits, arguments).describe();
}

}  // namespace ebbtide
