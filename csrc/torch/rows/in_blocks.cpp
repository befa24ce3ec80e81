#include "rows/in_blocks.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include "device/device_addresses.h"
#include "device/device_call.h"
#include "dispatch/interceptor.h"
#include "plan/row_blocks.h"
#include "python/python_errors.h"
#include "rows/chain_run.h"
#include "rows/row_proof.h"

namespace ebbtide {
namespace {

bool has_large_value(c10::ArrayRef<c10::IValue> values, Bytes smallest) {
  return std::ranges::any_of(values, [&](const c10::IValue& value) {
    if (value.isTensor()) return is_worth_slicing(value.toTensor(), smallest);
    if (value.isIntList()) {
      double count = 1;
      for (const c10::IValue& size : value.toListRef()) count *= static_cast<double>(size.toInt());
      return 4 * count >= static_cast<double>(smallest);
    }
    return value.isTensorList() && has_large_value(value.toListRef(), smallest);
  });
}

// A tensor as the operator would return it, so far with an empty storage.
at::Tensor new_result(const DescribedCall& described, caffe2::TypeMeta dtype) {
  return at::empty({0}, at::TensorOptions(described.device).dtype(dtype));
}

void give_shape(const at::Tensor& tensor, const RowCall& call, const RowResult& result) {
  Dims sizes = call.leading_sizes;
  if (result.has_last_dimension) sizes.push_back(result.width);
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  call.result_strides.empty()
      ? impl.set_sizes_contiguous(sizes)
      : impl.set_sizes_and_strides(c10::IntArrayRef(sizes), c10::IntArrayRef(call.result_strides));
}

// See dispatch/interceptor.h. It runs a chain in place of its last operator.
struct ChainStrategy {
  void load(Call& call, bool /*outermost*/) const {
    call.operation().context = place.context();
    Engine& engine = place.engine();
    engine.with_lock(
        [&] { engine.leaves().use(call.operation(), inputs.leaves(), *chain.rows()); });
  }
  void run(Call& call, bool /*outermost*/) {
    results = run_chain(place, call.operation(), chain.schedule());
  }
  void collect(Call& call, Operands& large) const {
    for (const at::Tensor& result : results) {
      c10::StorageImpl* storage = result.storage().unsafeGetStorageImpl();
      if (const auto operand = place.operand(storage, &call.operation())) large.push_back(*operand);
    }
  }
  static std::optional<Recording> capture(const Operands& /*results*/) { return std::nullopt; }

  const Place& place;
  const RowInputs& inputs;
  const RowReplay& chain;
  Tensors results{};
};

// One call of a row-wise operator, from the engine's choice to its results.
class SlicedCall {
 public:
  SlicedCall(const Place& place, DescribedCall described)
      : place_(place),
        engine_(place.engine()),
        described_(std::move(described)),
        call_(described_.call),
        request_{.info = call_.traits->info, .whole_kind = call_.traits->whole_kind},
        inputs_(engine_) {}

  // Empty if it must run whole.
  std::optional<Tensors> run() {
    const Slicer::Way way = choose();
    if (way == Slicer::Way::kWhole) return std::nullopt;
    const RecordedSettings settings(call_.on_cpu);
    int depth = 1;
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      const std::shared_ptr<const RowNode>& earlier = inputs_.source(i).chain;
      if (earlier && !earlier->settings.agree_with(settings)) return std::nullopt;
      if (earlier) depth = std::max(depth, earlier->depth + 1);
    }
    call_.cut_for(block_);
    if (!prove_rows(place_, described_, block_)) return std::nullopt;

    if (Accelerator* accelerator = place_.accelerator()) before_device_operator(*accelerator);
    const auto afterwards = c10::make_scope_exit([&] {
      if (Accelerator* accelerator = place_.accelerator()) after_device_operator(*accelerator);
    });
    if (way != Slicer::Way::kInBlocks && has_large_result()) {
      const at::Tensor result = defer(depth, settings);
      if (result.defined() && (way == Slicer::Way::kBuilt || depth >= kDeepestChain)) build(result);
      if (result.defined()) return Tensors{result};
    }
    if (call_.traits->in_place) return std::nullopt;
    return run_now(settings);
  }

 private:
  Bytes result_bytes() const { return call_.rows() * call_.row_bytes(); }
  bool has_large_result() const {
    return call_.results.size() == 1 && call_.traits->kind != RowTraits::Kind::kLoss &&
           result_bytes() >= (call_.on_cpu ? smallest_in_ram : Engine::kSmallest);
  }

  Slicer::Way choose() {
    request_.key = call_.key;
    request_.context = place_.context();
    request_.result = result_bytes();
    request_.scratch = described_.scratch;
    request_.deferrable = has_large_result();
    request_.in_graph = request_.context.node.has_value();
    request_.in_place = call_.traits->in_place;
    request_.forced = forced_block_size > 0;
    for (std::size_t i = 0; i < described_.tensors.size(); ++i) {
      const at::Tensor& tensor = described_.tensors[i];
      c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
      request_.in_graph |= tensor.requires_grad() && in_forward_pass();
      const std::optional<Operand> operand = place_.operand(storage);
      if (call_.arguments[i].role == RowArgument::Role::kShape) {
        if (operand) request_.unread = *operand;
      } else if (operand) {
        operands_.push_back(*operand);
      } else {
        request_.copied += bytes_of(*storage).size;
      }
    }
    if (request_.in_place && !changes_all_of_its_storage()) return Slicer::Way::kWhole;
    return engine_.with_lock([&] {
      block_ =
          request_.forced ? forced_block_size.load() : place_.block_size(engine_.session().room());
      return engine_.slicer().choose(request_, operands_, inputs_);
    });
  }

  bool changes_all_of_its_storage() const {
    const at::Tensor& self = described_.tensors.front();
    const auto shares_it = [&](const at::Tensor& other) { return other.is_alias_of(self); };
    return !operands_.empty() &&
           operands_.front().handle == self.storage().unsafeGetStorageImpl() &&
           self.is_contiguous() && self.nbytes() == self.storage().nbytes() &&
           std::ranges::count_if(described_.tensors, shares_it) == 1;
  }

  // Throws NoRoom if it `lasts`, and a copy finds no room on the device.
  RowNode::Source source_of(std::size_t argument, bool lasts) const {
    if (call_.arguments[argument].role == RowArgument::Role::kShape) return {};
    const c10::Storage& storage = described_.tensors[argument].storage();
    const auto* operand =
        std::ranges::find(operands_, storage.unsafeGetStorageImpl(), &Operand::handle);
    if (operand != operands_.end()) {
      const RowInputs::Source& source = inputs_.source(operand - operands_.begin());
      if (source.chain) return source.chain;
      if (source.leaf != nullptr) return source.leaf;
    }
    if (!lasts) return storage;
    const os::Span bytes = bytes_of(*storage.unsafeGetStorageImpl());
    if (storage.device().is_cpu()) return Snapshot(bytes);
    DeviceSnapshot snapshot{bytes, nullptr};
    const Device::Copy copy = snapshot.allocate(*place_.torch_device());
    place_.torch_device()->copy_within({&copy, 1}, place_.torch_device()->current_stream());
    return snapshot;
  }

  std::unique_ptr<RowReplay> make_chain(bool lasts, int depth,
                                        const RecordedSettings& settings) const {
    auto node = std::make_shared<RowNode>(RowNode{call_, {}, settings, depth});
    for (std::size_t i = 0; i < call_.arguments.size(); ++i) {
      node->sources.push_back(source_of(i, lasts));
    }
    return std::make_unique<RowReplay>(place_, BlockSchedule(std::move(node), block_));
  }

  // Undefined if it cannot be.
  at::Tensor defer(int depth, const RecordedSettings& settings) {
    std::unique_ptr<Replay> chain;
    try {
      chain = make_chain(true, depth, settings);
    } catch (const NoRoom&) {
      return {};
    }
    Slicer& slicer = engine_.slicer();
    if (request_.in_place) {
      const bool done = engine_.with_lock(
          [&] { return slicer.defer_in_place(operands_.front(), inputs_, chain); });
      return done ? described_.tensors.front() : at::Tensor();
    }
    at::Tensor result = new_result(described_, call_.results.front().dtype);
    const os::Span bytes = engine_.with_lock([&] {
      const Storage* storage = slicer.defer(request_, inputs_, chain);
      return storage != nullptr ? storage->bytes : os::Span();
    });
    if (bytes.data == nullptr) return {};
    place_.attach(result.storage().unsafeGetStorageImpl(), bytes);
    give_shape(result, call_, call_.results.front());
    return result;
  }

  void build(const at::Tensor& result) const {
    const std::optional<Operand> operand = place_.operand(result.storage().unsafeGetStorageImpl());
    if (!operand) return;
    OpScope scope(engine_, request_.info);
    scope.operation().context = request_.context;
    engine_.with_lock([&] { engine_.slicer().build_deferred(scope.operation(), {&*operand, 1}); });
  }

  Tensors run_now(const RecordedSettings& settings) {
    const std::unique_ptr<RowReplay> chain = make_chain(false, 1, settings);
    ChainStrategy strategy{place_, inputs_, *chain};
    intercept(engine_, call_.traits->info, strategy);
    Tensors results;
    for (const at::Tensor& flat : strategy.results) {
      const at::Tensor& result = results.emplace_back(new_result(described_, flat.dtype()));
      result.unsafeGetTensorImpl()->set_storage_keep_dtype(flat.storage());
      flat.dim() == 0 ? result.unsafeGetTensorImpl()->set_sizes_contiguous({})
                      : give_shape(result, call_, call_.results[results.size() - 1]);
    }
    return results;
  }

  const Place place_;
  Engine& engine_;
  DescribedCall described_;
  RowCall& call_;
  Slicer::Request request_;
  Operands operands_;
  RowInputs inputs_;
  Bytes block_ = 0;
};

}  // namespace

bool try_in_blocks(const RowTraits& traits, c10::Stack& stack) {
  if (Call::any() || EngineWork::active() || UnwatchedExtension::active() ||
      at::in_parallel_region())
    return false;
  const std::size_t count = traits.op.schema().arguments().size();
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, count);
  const std::optional<Place> place =
      Place::of(accelerator_of_result(arguments).value_or(c10::Device(c10::kCPU)));
  if (!place || !place->engine().recomputes() ||
      !has_large_value(arguments, smallest_sliced_on(place->engine())) ||
      (place->accelerator() != nullptr && place->torch_device()->capturing())) {
    return false;
  }
  std::optional<DescribedCall> described = describe_rows(traits, arguments);
  if (!described) return false;
  try {
    const std::optional<Tensors> results = SlicedCall(*place, std::move(*described)).run();
    if (!results) return false;
    torch::jit::drop(stack, count);
    stack.insert(stack.end(), results->begin(), results->end());
    return true;
  } catch (...) {
    rethrow_for_python();
  }
}

}  // namespace ebbtide
