#include "cpu/scratch_estimates.h"

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>

namespace ebbtide {
namespace {

using Values = c10::ArrayRef<c10::IValue>;

// The headroom covers less.
constexpr Bytes kLeastEstimate = 4 * kMiB;
constexpr Bytes kIndex = sizeof(std::int64_t);
// A value beside its index, with padding.
constexpr Bytes kPair = 2 * kIndex;

// 0 for a dimension that the kernel will refuse.
Bytes length_along(const at::Tensor& tensor, std::int64_t dim) {
  return -tensor.dim() <= dim && dim < tensor.dim() ? tensor.size(dim) : 0;
}

// The elements of the rows that are worked on at once, one a thread.
Bytes elements_in_work(const at::Tensor& tensor, std::int64_t dim) {
  return std::min(length_along(tensor, dim) * at::get_num_threads(), tensor.numel());
}

// topk and mode copy each row into a vector of pairs, and median into a vector of indices.
template <int DimArgument, Bytes Each>
Scratch for_rows(Values arguments) {
  const Bytes size =
      Each * elements_in_work(arguments[0].toTensor(), arguments[DimArgument].toInt());
  return {size, size};
}

Scratch for_topk(Values arguments) {
  const at::Tensor& tensor = arguments[0].toTensor();
  const Bytes length = length_along(tensor, arguments[2].toInt());
  Scratch scratch = for_rows<2, kPair>(arguments);
  if (length > 0 && arguments[1].isInt()) {
    const Bytes picked =
        tensor.numel() / length * std::clamp<Bytes>(arguments[1].toInt(), 0, length);
    scratch.results = picked * (tensor.element_size() + kIndex);
  }
  return scratch;
}

// A long vector of integers is sorted by radix, through a second copy. std::stable_sort takes pairs
// for half a row. A sort that need not be stable takes none where it has a SIMD kernel.
Scratch for_sort(const at::Tensor& tensor, bool stable, std::int64_t dim, bool descending) {
  const Bytes elements = elements_in_work(tensor, dim);
  const bool by_radix = tensor.dim() == 1 && !descending && at::get_num_threads() > 1 &&
                        c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false);
  const Bytes size = elements * (by_radix ? tensor.element_size() + kIndex : kPair / 2);
  return {stable || by_radix ? size : 0, size, tensor.numel() * (tensor.element_size() + kIndex)};
}

Scratch for_stable_sort(Values arguments) {
  return for_sort(arguments[0].toTensor(), arguments[1].isBool() && arguments[1].toBool(),
                  arguments[2].toInt(), arguments[3].toBool());
}

Scratch for_plain_sort(Values arguments) {
  return for_sort(arguments[0].toTensor(), false, arguments[1].toInt(), arguments[2].toBool());
}

Bytes largest_prime_factor(Bytes number) {
  for (Bytes factor = 2; factor * factor <= number;) {
    if (number % factor == 0) {
      number /= factor;
    } else {
      ++factor;
    }
  }
  return number;
}

// In complex numbers, as measured with MKL. A length with small factors takes about its own size. A
// large prime is done as a convolution, in two buffers of a power of two that is twice as long, and
// for real numbers that spreads to the whole of an odd length.
Scratch for_one_transform(Bytes length, bool real) {
  constexpr Bytes kLargestDirect = 127;
  const Bytes prime = largest_prime_factor(length);
  if (prime <= kLargestDirect) return {length / 2, 3 * length / 2};
  const Bytes padded = real && (length % 2 == 1 || length == 2 * prime) ? length : prime;
  const auto buffers =
      2 * static_cast<Bytes>(std::bit_ceil(static_cast<std::uint64_t>(2 * padded)));
  if (padded < length) return {length / 2 + buffers, 3 * length / 2 + buffers + 3 * padded};
  const Bytes halves = length % 2 == 0 ? 1 : real ? 5 : 3;
  return {buffers + halves * length / 2, buffers + 3 * length};
}

enum class Transform { kComplex, kFromReal, kToReal };

template <Transform Kind>
Scratch for_fft(Values arguments) {
  const at::Tensor& tensor = arguments[0].toTensor();
  const std::vector<std::int64_t> dims = arguments[1].toIntVector();
  const Bytes complex = tensor.element_size() * (tensor.is_complex() ? 1 : 2);
  Scratch scratch;
  for (const std::int64_t dim : dims) {
    const bool last = dim == dims.back();
    const Bytes length =
        Kind == Transform::kToReal && last ? arguments[3].toInt() : length_along(tensor, dim);
    if (length < 2 || length > Bytes{1} << 40U) continue;
    const Scratch one = for_one_transform(length, Kind != Transform::kComplex && last);
    const Bytes threads = std::clamp<Bytes>(tensor.numel() / length, 1, at::get_num_threads());
    scratch = {std::max(scratch.least, one.least * complex),
               std::max(scratch.most, one.most * complex * (threads + 1) / 2)};
  }
  scratch.results = tensor.numel() * complex;
  return scratch;
}

}  // namespace

ScratchEstimator scratch_estimator(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  const auto has_at = [&](const char* argument, int index) {
    return schema.argumentIndexWithName(argument) == index &&
           schema.arguments()[index].type()->kind() == c10::TypeKind::IntType;
  };
  if (name == "aten::topk" && has_at("dim", 2)) return &for_topk;
  if (name == "aten::mode" && has_at("dim", 1)) return &for_rows<1, kPair>;
  if ((name == "aten::median" || name == "aten::nanmedian") && has_at("dim", 1)) {
    return &for_rows<1, kIndex>;
  }
  if (name == "aten::sort" && has_at("dim", 2)) return &for_stable_sort;
  if (name == "aten::sort" && has_at("dim", 1)) return &for_plain_sort;
  if (name == "aten::_fft_c2c") return &for_fft<Transform::kComplex>;
  if (name == "aten::_fft_r2c") return &for_fft<Transform::kFromReal>;
  if (name == "aten::_fft_c2r") return &for_fft<Transform::kToReal>;
  return nullptr;
}

void expect_scratch(Operation& operation, ScratchEstimator estimator,
                    c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& tensor = arguments[0].toTensor();
  if (!tensor.defined() || !tensor.is_cpu() || tensor.is_nested() ||
      tensor.key_set().has(c10::DispatchKey::Python) ||
      tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
      tensor.numel() > kUnlimited / kKiB) {
    return;
  }
  const Scratch estimate = estimator(arguments);
  if (estimate.most < kLeastEstimate) return;
  Scratch& scratch = operation.scratch;
  scratch = {std::max(scratch.least, estimate.least), std::max(scratch.most, estimate.most),
             std::max(scratch.results, estimate.results)};
}

}  // namespace ebbtide
