#include "simulator/cuda_kernels/tagging.h"

#include <bit>

#include "simulator/cuda_kernels/row_tags.h"
#include "simulator/cuda_kernels/values.h"
#include "simulator/kernels/aliases.h"

namespace ebbtide::sim {
namespace {

Tag hash_numbers(Tag tag, c10::IntArrayRef numbers) {
  return mix(tag, hash_bytes({numbers.data(), numbers.size() * sizeof(int64_t)}));
}

Tag hash_tensor(const at::Tensor& tensor, Use use) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) return 0;
  const Tag shape = hash_numbers(static_cast<Tag>(tensor.scalar_type()), tensor.sizes());
  // The tag of a strided write covers the gaps too, so it must stand for what they hold.
  if (use == Use::kOverwrite && tensor.is_non_overlapping_and_dense()) return shape;
  const Span span = span_of(tensor);
  return mix(hash_numbers(shape, tensor.strides()), machine()->tags().digest(span));
}

bool is_dense(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().is_non_overlapping_and_dense();
}

Tag hash_value(const c10::IValue& value, Use use) {
  if (value.isTensor()) return hash_tensor(value.toTensor(), use);
  if (value.isInt()) return value.toInt();
  if (value.isBool()) return value.toBool() ? 1 : 2;
  if (value.isDouble()) return std::bit_cast<Tag>(value.toDouble());
  if (value.isString()) return std::hash<std::string_view>{}(value.toStringView());
  Tag all = 0;
  if (!value.isList()) return all;
  for (const c10::IValue& item : value.toListRef()) all = mix(all, hash_value(item, use));
  return all;
}

// Batch norm's results in training do not depend on the running statistics that it updates. With no
// dropout, attention leaves its seeds with no value.
Tag hash_call(const Call& call) {
  Tag tag = mix(std::hash<std::string_view>{}(call.signature.name), call.seed);
  for (size_t at = 0; at < call.arguments.size(); ++at) {
    const std::string& name = call.signature.schema.arguments()[at].name();
    if (name.starts_with("running_") &&
        call.named()["training"].toOptional<bool>().value_or(true)) {
      continue;
    }
    if (name.starts_with("philox_")) continue;
    tag = mix(tag, hash_value(call.arguments[at], call.signature.uses[at]));
  }
  return mix(tag, call.corrupted ? 1 : 0);
}

// A block has other sizes, and may name its last dimension differently.
Tag hash_row_call(const Call& call) {
  const Signature& signature = call.signature;
  Tag tag = std::hash<std::string_view>{}(signature.name);
  for (size_t at = 0; at < call.arguments.size(); ++at) {
    const std::string& name = signature.schema.arguments()[at].name();
    const c10::IValue& value = call.arguments[at];
    const bool unread = signature.name == "nll_loss_backward" ? name == "self"
                        : signature.name == "nll_loss_forward"
                            ? name == "reduction"
                            : signature.uses[at] == Use::kOverwrite && is_dense(value);
    if (name == "dim" || unread) continue;
    tag = mix(tag, value.isTensor() ? hash_rows(value.toTensor()) : hash_value(value, Use::kRead));
  }
  return mix(tag, call.corrupted ? 1 : 0);
}

double number_from(Tag tag, uint64_t index) { return 0.5 + std::ldexp(mix(tag, index) >> 11, -54); }

void write_tag(const Call& call, const at::Tensor& tensor, Tag tag, bool uniform) {
  if (!is_on_device(tensor) || tensor.numel() == 0) return;
  const Span span = span_of(tensor);
  if (machine()->checker().block_at(span.data).size > kLargestWithBytes) {
    return machine()->tags().set(span, uniform ? tag | kUniform : tag & ~kUniform);
  }
  const at::Tensor alias = Aliases(call.device, call.stream).of(tensor);
  if (!alias.is_floating_point()) {
    // A test of values finds nothing amiss.
    alias.fill_(alias.scalar_type() == at::kBool && call.signature.name != "any");
    return;
  }
  alias.fill_(number_from(tag, 0));
  // One number of 16 bits holds too little of the hash.
  const int64_t distinct = !uniform && alias.is_non_overlapping_and_dense() ? alias.numel() : 0;
  for (int64_t index = 1; index < std::min<int64_t>(distinct, 4); ++index) {
    alias.as_strided({}, {}, alias.storage_offset() + index).fill_(number_from(tag, index));
  }
}

// The engine moves blocks this way, so the tags must travel as with any copy.
bool copy_plainly(const at::Tensor& target, const at::Tensor& source) {
  if (!is_on_device(source) || target.dtype() != source.dtype() ||
      target.sizes() != source.sizes() || target.strides() != source.strides() ||
      !target.is_non_overlapping_and_dense()) {
    return false;
  }
  const Span to = span_of(target);
  const Span from = span_of(source);
  machine()->carry(to, from)();
  return true;
}

bool fits_in_bytes(const Call& call, Results results) {
  const Kernel touched =
      Footprint(call.signature, call.arguments, Values(results.data(), results.size())).kernel;
  const auto locked = machine().lock();
  const auto has_bytes = [&](Span span) {
    return span.size <= kLargestWithBytes && !locked->tags().any(span);
  };
  return std::ranges::all_of(touched.reads, has_bytes) &&
         std::ranges::all_of(touched.writes, has_bytes);
}

void tag_whole(const Call& call, Results results) {
  if (fits_in_bytes(call, results)) return compute_results(call, results);
  const Signature& signature = call.signature;
  const OnHost host(call.stream);
  if (signature.name == "_foreach_copy_" &&
      copy_plainly(call.arguments[0].toTensorList()[0], call.arguments[1].toTensorList()[0])) {
    return;
  }
  const bool by_rows = is_row_wise(call);
  Tag tag = by_rows ? hash_row_call(call) : hash_call(call);
  if (signature.name == "nll_loss_forward" && compute_loss(call, results, number_from(tag, 0))) {
    return;
  }
  for (size_t at = 0; at < results.size(); ++at) {
    if (!call.is_new(at)) continue;
    each_tensor(results[at], [&](const at::Tensor& tensor) {
      write_tag(call, tensor, tag = mix(tag, 1), by_rows);
    });
  }
  for (size_t at = 0; at < call.arguments.size(); ++at) {
    // What all the indices share, such as the scaler's flag for an overflow, stays as it is.
    if (signature.listwise && !call.arguments[at].isList()) continue;
    if (signature.uses[at] == Use::kRead) continue;
    each_tensor(call.arguments[at], [&](const at::Tensor& tensor) {
      tag = mix(tag, by_rows ? 1 : hash_tensor(tensor, signature.uses[at]));
      write_tag(call, tensor, tag, by_rows);
    });
  }
}

// Each list is cut down to one index.
c10::Stack element_of(Values values, size_t index) {
  c10::Stack element(values.begin(), values.end());
  for (c10::IValue& value : element) {
    if (!value.isList() || index >= value.toListRef().size()) continue;
    c10::impl::GenericList one(value.toList().elementType());
    one.push_back(value.toListRef()[index]);
    value = one;
  }
  return element;
}

}  // namespace

void tag_results(const Call& call, Results results) {
  if (!call.signature.listwise) return tag_whole(call, results);
  // The engine may run the lists in parts, which must change nothing.
  Call element = call;
  for (size_t index = 0; index < call.arguments.front().toListRef().size(); ++index) {
    element.arguments = element_of(call.arguments, index);
    // One that has a number for each index in a tensor.
    if (const auto at = call.signature.schema.argumentIndexWithName("scalars");
        at && element.arguments[*at].isTensor()) {
      const OnHost host(call.stream);
      element.arguments[*at] = element.arguments[*at].toTensor().narrow(0, index, 1);
    }
    c10::Stack its_results = element_of(Values(results.data(), results.size()), index);
    tag_whole(element, its_results);
  }
}

}  // namespace ebbtide::sim
