#include "rows/block_evaluator.h"

#include <ATen/ops/empty.h>

namespace ebbtide {

Tensors BlockEvaluator::compute(const RowNode& node, RowCall::Rows rows) {
  const RowCall& call = node.call;
  const RowCall::Rows block = call.widen(rows);
  Tensors parts;
  for (std::size_t i = 0; i < call.arguments.size(); ++i) parts.push_back(argument(node, i, block));
  Tensors results = run_rows(call, block, parts, place_.device());
  if (block.count == rows.count) return results;
  for (at::Tensor& result : results) {
    const std::int64_t row = result.numel() / block.count;
    result = result.narrow(0, (rows.first - block.first) * row, rows.count * row);
  }
  return results;
}

at::Tensor BlockEvaluator::argument(const RowNode& node, std::size_t index, RowCall::Rows rows) {
  const RowArgument& argument = node.call.arguments[index];
  std::optional<TensorLayout> layout = node.call.part_of(argument, rows);
  if (!layout) return {};
  if (argument.role == RowArgument::Role::kShape) return allocate(layout->sizes(), layout->dtype());
  Part part = fetch(node.sources[index], layout->bytes());
  layout->start_at(part.bytes.begin);
  return layout->over(std::move(part.storage), place_.torch_device());
}

BlockEvaluator::Part BlockEvaluator::fetch(const RowNode::Source& source, ByteRange bytes) {
  const auto all_of = [](c10::Storage storage) {
    const auto size = static_cast<Bytes>(storage.nbytes());
    return Part{std::move(storage), {0, size}};
  };
  if (const auto* node = std::get_if<std::shared_ptr<const RowNode>>(&source)) {
    return fetch_shared(node->get(), bytes, [&] { return compute_bytes(**node, bytes); });
  }
  if (const auto* leaf = std::get_if<const Version*>(&source)) {
    return fetch_shared(*leaf, bytes, [&] { return read_leaf(**leaf, bytes); });
  }
  if (const auto* copy = std::get_if<Snapshot>(&source)) return all_of(borrow(copy->bytes()));
  if (const auto* copy = std::get_if<DeviceSnapshot>(&source)) {
    place_.engine().with_lock([&] { copy->copy->prepare_read(); });
    return all_of(place_.borrow({copy->copy->data(), copy->original.size}));
  }
  return all_of(std::get<c10::Storage>(source));
}

// What several operators read is kept until the last of them has.
BlockEvaluator::Part BlockEvaluator::fetch_shared(const void* source, ByteRange bytes,
                                                  c10::function_ref<Part()> make) {
  const auto kept = shared_.find(source);
  if (kept != shared_.end() && kept->second.part.bytes.contains(bytes)) {
    Part part = kept->second.part;
    if (--kept->second.readers_left == 0) shared_.erase(kept);
    return part;
  }
  if (kept != shared_.end()) shared_.erase(kept);
  Part part = make();
  const int others = schedule_.readers(source) - 1;
  if (others > 0) shared_[source] = {part, others};
  return part;
}

BlockEvaluator::Part BlockEvaluator::compute_bytes(const RowNode& node, ByteRange bytes) {
  const RowCall& call = node.call;
  const caffe2::TypeMeta dtype = call.results.front().dtype;
  const auto item = static_cast<Bytes>(dtype.itemsize());
  const Bytes row = call.row_bytes();
  const ByteRange whole_rows{round_down(bytes.begin, row), round_up(bytes.end, row)};
  const Bytes aligned = round_down(whole_rows.begin, call.alignment() * item);

  std::optional<Part> direct;
  at::Tensor assembled;
  for_each_run(call, bytes, [&](RowCall::Rows rows) {
    const at::Tensor result = compute(node, rows).front();
    const Bytes start = rows.first * row - result.storage_offset() * item;
    if (rows.count * row == whole_rows.size() && start % (call.alignment() * item) == 0) {
      direct = {result.storage(), {start, whole_rows.end}};
      return;
    }
    if (!assembled.defined()) assembled = allocate((whole_rows.end - aligned) / item, dtype);
    assembled.narrow(0, (rows.first * row - aligned) / item, result.numel()).copy_(result);
  });
  return direct ? *direct : Part{assembled.storage(), {aligned, whole_rows.end}};
}

BlockEvaluator::Part BlockEvaluator::read_leaf(const Version& leaf, ByteRange bytes) {
  Engine& engine = place_.engine();
  std::byte* const resident =
      engine.with_lock([&] { return engine.leaves().address_of(operation_, leaf); });
  if (resident != nullptr) return {place_.borrow({resident, leaf.size}), {0, leaf.size}};
  bytes.begin = round_down(bytes.begin, kKernelAlignment);
  const at::Tensor copy = allocate(bytes.size(), caffe2::TypeMeta::Make<std::uint8_t>());
  engine.with_lock([&] { engine.leaves().read(leaf, bytes.begin, span_of(copy)); });
  return {copy.storage(), bytes};
}

at::Tensor BlockEvaluator::allocate(c10::IntArrayRef sizes, caffe2::TypeMeta dtype) const {
  return at::empty(sizes, at::TensorOptions(place_.device()).dtype(dtype));
}

}  // namespace ebbtide
