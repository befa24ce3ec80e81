#include "rows/block_schedule.h"

#include <set>

namespace ebbtide {
namespace {

// An operator's arguments and result, and one more for its own scratch or an earlier argument.
constexpr int kTensorsAtOnce = 4;
constexpr int kMostSharedTensors = 2;

using SeenReads = std::set<std::tuple<const RowNode*, Bytes, Bytes>>;

// Whether those rows need nothing of the leaf before `start`. The rows by which a block is widened
// do not count, since their results are thrown away.
bool reads_only_from(const RowNode& node, RowCall::Rows rows, const Version& leaf, Bytes start,
                     SeenReads& seen) {
  bool only = true;
  for (std::size_t i = 0; i < node.sources.size() && only; ++i) {
    const std::optional<TensorLayout> part = node.call.part_of(node.call.arguments[i], rows);
    if (!part) continue;
    const ByteRange bytes = part->bytes();
    if (const auto* read = std::get_if<const Version*>(&node.sources[i])) {
      only = *read != &leaf || bytes.begin >= start;
    } else if (const auto* earlier =
                   std::get_if<std::shared_ptr<const RowNode>>(&node.sources[i])) {
      if (!seen.emplace(earlier->get(), bytes.begin, bytes.end).second) continue;
      for_each_run((*earlier)->call, bytes, [&](RowCall::Rows needed) {
        only = only && reads_only_from(**earlier, needed, leaf, start, seen);
      });
    }
  }
  return only;
}

}  // namespace

BlockSchedule::BlockSchedule(std::shared_ptr<const RowNode> root, Bytes block)
    : root_(std::move(root)) {
  survey(*root_);
  const RowCall& call = root_->call;
  const std::int64_t span = call.row_span();
  const std::int64_t length = call.run_length();
  const std::int64_t least = round_up(least_elements_, span) / span;
  const std::int64_t most = std::max(block / widest_item_ / span, least);
  const std::int64_t count =
      std::max<std::int64_t>(std::min(round_up(length, most) / most, length / least), 1);
  step_ = std::min(round_up(round_up(length, count) / count, call.row_multiple()), length);

  const auto shared =
      std::ranges::count_if(readers_, [](const auto& each) { return each.second > 1; });
  const auto tensors = std::min<std::int64_t>(nodes_ + 1, kTensorsAtOnce) +
                       std::min<std::int64_t>(shared, kMostSharedTensors);
  scratch_ = tensors * std::max(step_ * span, least_elements_) * widest_item_;
  signature_ = mix(signature_, span);
}

void BlockSchedule::survey(const RowNode& node) {
  const RowCall& call = node.call;
  ++nodes_;
  signature_ = mix(signature_, call.key);
  widest_item_ = std::max(widest_item_, call.widest_item());
  const std::int64_t least = std::min(call.least_rows(), call.run_length());
  least_elements_ = std::max(least_elements_, least * call.lines_per_row() * call.width);
  for (const RowNode::Source& source : node.sources) {
    if (const auto* leaf = std::get_if<const Version*>(&source)) ++readers_[*leaf];
    const auto* earlier = std::get_if<std::shared_ptr<const RowNode>>(&source);
    if (earlier != nullptr && ++readers_[earlier->get()] == 1) survey(**earlier);
  }
}

RowCall::Rows BlockSchedule::block_at(std::int64_t first) const {
  const std::int64_t length = root_->call.run_length();
  return {first, std::min(step_, length - first % length)};
}

std::optional<RowCall::Rows> BlockSchedule::sample() const {
  const RowCall& call = root_->call;
  const std::int64_t first = round_down(step_ / 2, call.row_multiple());
  if (first == 0 || step_ == call.rows()) return std::nullopt;
  return block_at(first);
}

Bytes BlockSchedule::result_bytes() const {
  const RowCall& call = root_->call;
  Bytes size = 0;
  for (std::size_t i = 0; i < call.results.size(); ++i) {
    size +=
        call.rows() * call.row_elements(i) * static_cast<Bytes>(call.results[i].dtype.itemsize());
  }
  return size;
}

bool BlockSchedule::can_overwrite(const Version& leaf) const {
  const RowCall& call = root_->call;
  for (std::int64_t first = 0; first < call.rows(); first = block_at(first).end()) {
    SeenReads seen;
    if (!reads_only_from(*root_, block_at(first), leaf, first * call.row_bytes(), seen))
      return false;
  }
  return true;
}

}  // namespace ebbtide
