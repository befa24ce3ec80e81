#include "rows/chain_run.h"

#include <ATen/ops/empty.h>

#include "dispatch/call.h"
#include "os/checksum.h"

namespace ebbtide {
namespace {

// A digest of some rows of a chain's first result, for another block to match.
class SampleCheck {
 public:
  SampleCheck(const Place& place, Operation& operation, const BlockSchedule& schedule)
      : place_(place), operation_(operation), call_(schedule.root()->call) {
    const std::optional<RowCall::Rows> rows = schedule.sample();
    if (!rows) return;
    offset_ = rows->first * call_.row_bytes();
    const Bytes size = round_down(rows->count * call_.row_bytes(), kWordSize);
    Engine& engine = place.engine();
    const auto is_due = [&] {
      return engine.recomputes() && engine.session().prover().is_check_due(schedule.signature());
    };
    if (offset_ % kWordSize != 0 || size < kLeastSize || !engine.with_lock(is_due)) return;

    at::Tensor sample;
    place.launch(operation, schedule.signature(), rows->count, schedule.scratch_bytes(), [&] {
      sample = BlockEvaluator(place, operation, schedule).compute(*schedule.root(), *rows).front();
      if (sample.storage_offset() > 0) sample = sample.clone();
    });
    const os::Span bytes = span_of(sample).part(0, size_ = size);
    if (Accelerator* accelerator = place.accelerator()) {
      on_device_ = accelerator->backend.with_verifier(
          [&](Verifier& verifier) { return verifier.expect(operation, bytes); });
    } else {
      in_ram_ = checksum(bytes);
    }
  }

  void compare(const at::Tensor& result) const {
    if (size_ == 0) return;
    const os::Span bytes = span_of(result).part(offset_, size_);
    if (on_device_)
      return place_.accelerator()->backend.with_verifier(
          [&](Verifier& verifier) { verifier.confirm(operation_, on_device_, bytes.data); });
    if (checksum(bytes) == in_ram_) return;
    Engine& engine = place_.engine();
    engine.with_lock(
        [&] { engine.session().prover().note(call_.key, operation_.info.name, false); });
    throw std::runtime_error("ebbtide: the chain that ends in " + operation_.info.name +
                             " gave other bits in other blocks of rows. Discard this step's graph, "
                             "and use recompute=False or --no-recompute.");
  }

 private:
  static constexpr Bytes kWordSize = 8;
  static constexpr Bytes kLeastSize = 64;

  const Place& place_;
  Operation& operation_;
  const RowCall& call_;
  Bytes offset_ = 0;
  Bytes size_ = 0;
  std::shared_ptr<Digest> on_device_;
  std::uint64_t in_ram_ = 0;
};

Tensors allocate_results(const Place& place, Operation& operation, const BlockSchedule& schedule,
                         os::Span into) {
  const RowCall& call = schedule.root()->call;
  Tensors results;
  const Bytes size = into.data != nullptr ? 0 : schedule.result_bytes();
  place.launch(operation, call.traits->info.kind, size, size, [&] {
    results.clear();
    for (std::size_t i = 0; i < call.results.size(); ++i) {
      const std::int64_t count = call.rows() * call.row_elements(i);
      const auto options = at::TensorOptions(place.device()).dtype(call.results[i].dtype);
      results.push_back(into.data != nullptr
                            ? at::empty({0}, options).set_(place.borrow(into), 0, {count}, {1})
                            : at::empty({count}, options));
    }
  });
  for (const at::Tensor& result : results) {
    if (into.data == nullptr) place.operand(result.storage().unsafeGetStorageImpl(), &operation);
  }
  return results;
}

void run_blocks(const Place& place, Operation& operation, const BlockSchedule& schedule,
                const Tensors& results, bool over_a_leaf) {
  const RowNode& root = *schedule.root();
  const RowCall& call = root.call;
  for (std::int64_t first = 0; first < call.rows(); first = schedule.block_at(first).end()) {
    const RowCall::Rows rows = schedule.block_at(first);
    place.launch(operation, schedule.signature(), rows.count, schedule.scratch_bytes(), [&] {
      const Tensors block = BlockEvaluator(place, operation, schedule).compute(root, rows);
      operation.overwrites_leaf = over_a_leaf;
      for (std::size_t i = 0; i < results.size(); ++i) {
        results[i].narrow(0, first * call.row_elements(i), block[i].numel()).copy_(block[i]);
      }
    });
  }
}

// The blocks of a loss give each row's term, which is still to be reduced.
Tensors finish(const Place& place, Operation& operation, const BlockSchedule& schedule,
               Tensors results) {
  const RowNode& root = *schedule.root();
  const RowCall& call = root.call;
  if (call.traits->kind != RowTraits::Kind::kLoss) return results;

  const at::Tensor terms = results.front();
  constexpr Bytes kScratchForEachRow = 16;
  place.launch(operation, call.key, call.rows(), kScratchForEachRow * call.rows(), [&] {
    BlockEvaluator evaluator(place, operation, schedule);
    results = finish_loss(call, terms, evaluator.argument(root, 1, {0, call.rows()}));
  });
  return results;
}

}  // namespace

Tensors run_chain(const Place& place, Operation& operation, const BlockSchedule& schedule,
                  os::Span into) {
  Tensors results = allocate_results(place, operation, schedule, into);
  const SampleCheck sample(place, operation, schedule);
  run_blocks(place, operation, schedule, results, into.data != nullptr);
  sample.compare(results.front());
  return finish(place, operation, schedule, std::move(results));
}

Tensors run_chain_unchecked(const Place& place, Operation& operation,
                            const BlockSchedule& schedule) {
  Tensors results = allocate_results(place, operation, schedule, {});
  run_blocks(place, operation, schedule, results, false);
  return finish(place, operation, schedule, std::move(results));
}

Bytes RowReplay::footprint() const {
  auto size = static_cast<Bytes>(sizeof(*this) + sizeof(RowNode));
  for (const RowNode::Source& source : schedule_.root()->sources) {
    if (const auto* copy = std::get_if<Snapshot>(&source)) size += copy->bytes().size;
    if (const auto* copy = std::get_if<DeviceSnapshot>(&source)) size += copy->original.size;
  }
  return size;
}

void RowReplay::run(std::span<const os::Span> inputs, Operation& operation,
                    const Results& results) const {
  const RecordedSettings::Applied settings(schedule_.root()->settings);
  Call call(place_.engine(), operation);
  os::Span into;
  if (!inputs.empty()) {
    const os::Span leaf = inputs.front();
    into = {place_.accelerator() != nullptr ? DeviceBlock::named(leaf.data).data() : leaf.data,
            leaf.size};
  }
  const at::Tensor result = run_chain(place_, operation, schedule_, into).front();
  call.rethrow_failure();
  if (!inputs.empty()) return results(inputs);
  const std::optional<Operand> made =
      place_.operand(result.storage().unsafeGetStorageImpl(), &operation);
  if (made) results({&made->bytes, 1});
}

}  // namespace ebbtide
