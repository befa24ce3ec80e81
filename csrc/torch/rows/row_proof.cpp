#include "rows/row_proof.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <random>

#include "base/errors.h"
#include "base/log.h"
#include "dispatch/call.h"
#include "rows/chain_run.h"

namespace ebbtide {
namespace {

// A prime, so that no two rows are alike.
constexpr std::int64_t kPatternLength = 8191;
// For each tensor. More would only take time.
constexpr Bytes kMostProvedInRam = 16 * kMiB;
// Its arguments' rows count for one each, and these are the two results and a kernel's scratch.
constexpr int kTensorsBesideArguments = 3;

// What proofs have shown of each kind of call's results. Empty if they cannot be made in blocks.
class KnownResults {
 public:
  static KnownResults& all() {
    static auto* const instance = new KnownResults;
    return *instance;
  }

  std::optional<std::vector<RowResult>> find(Hash key) {
    const std::lock_guard held(mutex_);
    const auto entry = results_.find(key);
    return entry != results_.end() ? std::optional(entry->second) : std::nullopt;
  }
  void add(Hash key, std::vector<RowResult> results) {
    const std::lock_guard held(mutex_);
    results_[key] = std::move(results);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<Hash, std::vector<RowResult>> results_;
};

// An integer is 0, which is an index of any row.
at::Tensor made_up(std::int64_t count, caffe2::TypeMeta dtype, c10::Device device, int seed) {
  const auto options = at::TensorOptions(device).dtype(dtype);
  if (at::isIntegralType(dtype.toScalarType(), /*includeBool=*/false)) {
    return at::zeros({count}, options);
  }
  const std::int64_t length = std::min(count, kPatternLength);
  at::Tensor pattern = at::empty({length}, at::kFloat);
  std::minstd_rand generator(seed + 1);
  std::generate_n(pattern.mutable_data_ptr<float>(), length,
                  [&] { return std::uniform_real_distribution<float>(-4, 4)(generator); });
  if (dtype == at::kBool) pattern = pattern.gt(0);
  at::Tensor all = at::empty({round_up(count, length) / length, length}, options);
  return all.copy_(pattern.to(options).expand_as(all));
}

class RowProof {
 public:
  RowProof(const Place& place, Operation& operation, const DescribedCall& described, Bytes block)
      : place_(place), operation_(operation), described_(described), block_(block) {}

  // Returns nothing if the results are not of a kind that blocks can make.
  std::optional<bool> run(std::vector<RowResult>& results) {
    const RowCall& call = described_.call;
    const Bytes tensor = choose_rows() * call.row_span() * call.widest_item();
    const Bytes need = tensor * tensor_count();
    Engine& engine = place_.engine();
    engine.with_lock([&] {
      engine.begin(operation_);
      operation_.peak_allocated = need;
      engine.backend().reserve_and_load(operation_, need, {});
    });

    Tensors expected;
    std::shared_ptr<RowNode> node;
    place_.launch(operation_, call.key, need, need, [&] {
      node = make_node();
      Tensors parts;
      for (std::size_t i = 0; i < node->sources.size(); ++i) {
        const c10::Storage& storage = std::get<c10::Storage>(node->sources[i]);
        parts.push_back(node->call.arguments[i].layout.over(storage, place_.torch_device()));
      }
      expected = run_stock_kernel(node->call, parts);
    });
    if (!learn_results(expected, node->call)) return std::nullopt;
    results = node->call.results;
    const Hash whole = digest(std::move(expected));
    // At least two blocks.
    const BlockSchedule schedule(node, std::min(block_, tensor / 2));
    return digest(run_chain_unchecked(place_, operation_, schedule)) == whole;
  }

 private:
  int tensor_count() const {
    const RowCall& call = described_.call;
    const auto is_wide = [&](const RowArgument& each) {
      return each.role != RowArgument::Role::kWhole &&
             each.layout.bytes().size() >= call.rows() * call.lines_per_row() * call.width;
    };
    const bool wide_result = call.results.front().width == call.width;
    return static_cast<int>(std::ranges::count_if(call.arguments, is_wide)) +
           (wide_result ? kTensorsBesideArguments : 1);
  }

  std::int64_t choose_rows() {
    const RowCall& call = described_.call;
    Engine& engine = place_.engine();
    const Bytes free = engine.with_lock(
        [&] { return engine.session().budget().limit() - engine.storages().resident(); });
    const Bytes spare = free / 2 / tensor_count();
    const Bytes size = std::max(call.on_cpu ? std::min(spare, kMostProvedInRam) : spare, block_);
    const std::int64_t least = 2 * round_up(call.least_rows(), call.row_multiple());
    return rows_ = std::min(std::max(size / call.widest_item() / call.row_span(), least),
                            call.run_length());
  }

  // The first rows of the first run.
  std::shared_ptr<RowNode> make_node() const {
    auto node = std::make_shared<RowNode>(
        RowNode{described_.call, {}, RecordedSettings(described_.call.on_cpu)});
    RowCall& call = node->call;
    for (std::size_t i = 0; i < call.arguments.size(); ++i) {
      TensorLayout& layout = call.arguments[i].layout;
      layout = described_.call.part_of(call.arguments[i], {0, rows_}).value_or(layout);
      const at::Tensor& real = described_.tensors[i];
      if (real.unsafeGetTensorImpl()->is_wrapped_number()) {
        node->sources.emplace_back(real.storage());
        continue;
      }
      layout.start_at(round_down(layout.bytes().begin, call.alignment() * layout.item()));
      const std::int64_t count = layout.bytes().end / layout.item();
      node->sources.emplace_back(
          made_up(count, layout.dtype(), real.device(), static_cast<int>(i)).storage());
    }
    std::fill_n(call.shape.begin(), call.split, 1);
    call.shape[call.split] = rows_;
    return node;
  }

  // An integer's kernel may raise for some values, as for a division by zero, and must do so now.
  static bool learn_results(const Tensors& whole, RowCall& call) {
    if (call.traits->kind == RowTraits::Kind::kLoss) {
      call.results.front().has_last_dimension = false;
      return true;
    }
    call.results.clear();
    for (const at::Tensor& result : whole) {
      const bool pointwise = call.traits->kind == RowTraits::Kind::kPointwise;
      const bool integer = at::isIntegralType(result.scalar_type(), /*includeBool=*/false);
      if (!result.is_contiguous() || result.is_complex() || (pointwise && integer)) return false;
      call.results.push_back({.dtype = result.dtype(),
                              .width = result.numel() / call.rows() / call.lines_per_row(),
                              .has_last_dimension = pointwise
                                                        ? call.has_last_dimension
                                                        : result.dim() > std::ssize(call.shape)});
    }
    return true;
  }

  Hash digest(Tensors results) const {
    constexpr Bytes kUnit = 64;
    Hash all = 0;
    for (at::Tensor& result : results) {
      const auto size = static_cast<Bytes>(result.nbytes());
      if (size % kUnit != 0) {
        place_.launch(operation_, kUnit, size, size + kUnit, [&] {
          const Bytes count = round_up(size, kUnit) / static_cast<Bytes>(result.itemsize());
          at::Tensor padded = at::zeros({count}, result.options());
          padded.narrow(0, 0, result.numel()).copy_(result.view(-1));
          result = std::move(padded);
        });
      }
      Engine& engine = place_.engine();
      all = mix(all, engine.with_lock(
                         [&] { return engine.backend().digest(operation_, span_of(result)); }));
    }
    return all;
  }

  const Place& place_;
  Operation& operation_;
  const DescribedCall& described_;
  const Bytes block_;
  std::int64_t rows_ = 0;
};

// Returns false if there is no room for it now.
bool run_proof(const Place& place, const DescribedCall& described, Bytes block) {
  static const auto* const info = new OperatorInfo{.name = "A proof", .in_blocks = true};
  Engine& engine = place.engine();
  const RowCall& call = described.call;
  const Seconds start = engine.with_lock([&] { return engine.session().work_clock(); });
  std::vector<RowResult> results;
  std::optional<bool> same;
  try {
    OpScope scope(engine, *info);
    scope.operation().context = place.context();
    const Call within(engine, scope.operation());
    same = RowProof(place, scope.operation(), described, block).run(results);
  } catch (const BudgetError& error) {
    log_debug("no room for a proof: ", error.what());
    return false;
  } catch (const c10::Error& error) {
    // The real call will say what is wrong with it, if anything is.
    log_debug(call.traits->info.name, " cannot run in blocks: ", error.what_without_backtrace());
    return false;
  }
  KnownResults::all().add(call.key, same ? std::move(results) : std::vector<RowResult>());
  engine.with_lock([&] {
    engine.session().leave_out(engine.session().work_clock() - start);
    if (same) engine.session().prover().note(call.key, call.traits->info.name, *same);
  });
  return true;
}

}  // namespace

bool prove_rows(const Place& place, DescribedCall& described, Bytes block) {
  RowCall& call = described.call;
  if (call.traits->only_places()) return true;  // copies have no rounding to differ in
  Engine& engine = place.engine();
  const auto verdict = [&] {
    return engine.with_lock([&] { return engine.session().prover().verdict(call.key); });
  };
  const auto known = KnownResults::all().find(call.key);
  if (known && known->empty()) return false;
  if (verdict() == Prover::Verdict::kUntried && !run_proof(place, described, block)) return false;
  if (verdict() != Prover::Verdict::kProved) return false;
  call.results = KnownResults::all().find(call.key).value_or(call.results);
  return true;
}

}  // namespace ebbtide
