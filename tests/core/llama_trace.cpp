#include "llama_trace.h"

namespace ebbtide {
namespace {

using Slots = std::vector<SlotIndex>;

constexpr double kFlops = 700e12;
constexpr double kAttentionFlops = 500e12;
constexpr double kMemorySpeed = 3e12;
constexpr Seconds kLaunch = 3e-6;
constexpr Bytes kChunk = 256 * kMiB;  // of each list that one foreach operator takes

class Builder {
 public:
  explicit Builder(const Llama& model) : model_(model), width_(2 * model.tokens * model.hidden) {}

  Trace build() && {
    const SlotIndex table = weight(model_.vocabulary, model_.hidden);
    std::vector<Layer> layers(model_.layers);
    for (Layer& layer : layers) add_weights(layer);
    const SlotIndex head = weight(model_.vocabulary, model_.hidden);

    SlotIndex x = make("embedding", {table}, width_);
    for (Layer& layer : layers) {
      layer.input = x;
      run_up_to_last_saved(layer);
      x = map("add", {layer.middle, linear(layer.product, layer.down)});
    }
    const Norm last = norm(x);
    const SlotIndex logits = linear(last.output, head);
    const SlotIndex scores = map("_log_softmax", {make("_to_copy", {logits}, 2 * size(logits))});
    run("nll_loss_forward", {scores});

    forward_ = false;
    SlotIndex grad =
        map("_log_softmax_backward_data", {make("nll_loss_backward", {}, size(scores)), scores});
    grad = make("_to_copy", {grad}, size(logits));
    grad = norm_backward(linear_backward(grad, last.output, head), last);
    for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
      if (model_.checkpointed) run_up_to_last_saved(*layer);
      grad = backward(grad, *layer);
    }
    if (trains()) parameters_[table].grad = make("embedding_dense_backward", {grad}, size(table));
    if (trains()) update();
    return std::move(trace_);
  }

 private:
  struct Norm {
    SlotIndex wide, scaled, output;
  };
  struct Layer {
    SlotIndex wq, wk, wv, wo, gate, up, down;
    SlotIndex input, q, k, v, attended, middle, gated, activated, raised, product;
    Norm first, second;
  };
  struct Parameter {
    SlotIndex weight = 0, grad = 0, mean = 0, variance = 0, root = 0;
  };
  using Part = SlotIndex Parameter::*;

  bool trains() const { return model_.update != Llama::Update::kFrozen; }
  Bytes size(SlotIndex slot) const { return trace_.slots[slot].size(); }

  SlotIndex add_slot(const Slot& slot) {
    trace_.slots.push_back(slot);
    return static_cast<SlotIndex>(trace_.slots.size()) - 1;
  }

  // Weights are the first slots, so each is its own index in `parameters_`.
  SlotIndex weight(Bytes rows, Bytes columns) {
    return parameters_.emplace_back(Parameter{add_slot({{.size = 2 * rows * columns}})}).weight;
  }

  void add_weights(Layer& layer) {
    layer.wq = weight(model_.hidden, model_.hidden);
    layer.wk = weight(model_.hidden / 4, model_.hidden);
    layer.wv = weight(model_.hidden / 4, model_.hidden);
    layer.wo = weight(model_.hidden, model_.hidden);
    for (SlotIndex* wide : {&layer.gate, &layer.up, &layer.down}) {
      *wide = weight(model_.inner, model_.hidden);
    }
  }

  // A storage that the step makes is freed after its last use.
  Slots run(std::string_view name, const Slots& reads, const Slots& writes = {},
            const std::vector<Bytes>& creates = {}, Seconds arithmetic = 0) {
    Op op{.name = name, .uses = {}};
    for (const SlotIndex slot : reads) op.uses.push_back({slot, false});
    for (const SlotIndex slot : writes) op.uses.push_back({slot, true});
    op.arguments = static_cast<int>(op.uses.size());
    Slots results;
    for (const Bytes bytes : creates) {
      results.push_back(add_slot({{.size = bytes}, trace_.size(), kAfterStep, true, forward_}));
      op.uses.push_back({results.back(), true});
    }
    Bytes traffic = 0;
    for (const SlotIndex slot : writes) traffic += size(slot);
    for (const Use& use : op.uses) {
      traffic += size(use.slot);
      if (!trace_.slots[use.slot].carried()) trace_.slots[use.slot].end = trace_.size() + 1;
    }
    op.seconds = kLaunch + std::max(arithmetic, static_cast<double>(traffic) / kMemorySpeed);
    if (forward_) op.replay_seconds = op.seconds;
    trace_.ops.push_back(std::move(op));
    return results;
  }

  SlotIndex make(std::string_view name, const Slots& reads, Bytes bytes, Seconds arithmetic = 0) {
    return run(name, reads, {}, {bytes}, arithmetic).front();
  }
  SlotIndex map(std::string_view name, const Slots& reads) {
    return make(name, reads, size(reads.front()));
  }

  Seconds product_time(SlotIndex weight) const {
    return static_cast<double>(model_.tokens * size(weight)) / kFlops;
  }
  Seconds attention_time() const {
    return static_cast<double>(width_ * model_.sequence) / kAttentionFlops;
  }

  SlotIndex linear(SlotIndex x, SlotIndex weight) {
    const Bytes columns = size(x) / model_.tokens / 2;
    return make("mm", {x, weight}, size(weight) / columns * model_.tokens, product_time(weight));
  }

  SlotIndex linear_backward(SlotIndex grad, SlotIndex x, SlotIndex weight) {
    if (trains()) {
      parameters_[weight].grad = make("mm", {grad, x}, size(weight), product_time(weight));
    }
    return make("mm", {grad, weight}, size(x), product_time(weight));
  }

  Norm norm(SlotIndex x) {
    const SlotIndex wide = make("_to_copy", {x}, 2 * width_);
    run("mean", {map("pow", {wide})});
    const SlotIndex scaled = make("_to_copy", {map("mul", {wide})}, width_);
    return {wide, scaled, map("mul", {scaled})};
  }

  SlotIndex norm_backward(SlotIndex grad, const Norm& saved) {
    if (trains()) run("sum", {map("mul", {grad, saved.scaled})});
    const SlotIndex wide = make("_to_copy", {map("mul", {grad})}, 2 * width_);
    run("sum", {map("mul", {wide, saved.wide})});
    const SlotIndex direct = map("mul", {wide});
    run("add_", {map("mul", {map("mul", {saved.wide})})}, {direct});
    return make("_to_copy", {direct}, width_);
  }

  SlotIndex rotate(SlotIndex x) {
    const SlotIndex turned = map("cat", {x, make("neg", {x}, size(x) / 2)});
    const SlotIndex cosine = map("mul", {x});
    return map("add", {cosine, map("mul", {turned})});
  }

  void run_up_to_last_saved(Layer& layer) {
    layer.first = norm(layer.input);
    const SlotIndex q = linear(layer.first.output, layer.wq);
    const SlotIndex k = linear(layer.first.output, layer.wk);
    layer.v = linear(layer.first.output, layer.wv);
    layer.q = rotate(q);
    layer.k = rotate(k);
    layer.attended = make("flash_attention", {layer.q, layer.k, layer.v}, width_, attention_time());
    layer.middle = map("add", {layer.input, linear(layer.attended, layer.wo)});
    layer.second = norm(layer.middle);
    layer.gated = linear(layer.second.output, layer.gate);
    layer.activated = map("silu", {layer.gated});
    layer.raised = linear(layer.second.output, layer.up);
    layer.product = map("mul", {layer.activated, layer.raised});
  }

  SlotIndex backward(SlotIndex grad, const Layer& layer) {
    const SlotIndex product = linear_backward(grad, layer.product, layer.down);
    const SlotIndex raised = map("mul", {product, layer.activated});
    const SlotIndex activated = map("mul", {product, layer.raised});
    SlotIndex sum = linear_backward(raised, layer.second.output, layer.up);
    const SlotIndex gated = map("silu_backward", {activated, layer.gated});
    run("add_", {linear_backward(gated, layer.second.output, layer.gate)}, {sum});
    const SlotIndex middle = map("add", {grad, norm_backward(sum, layer.second)});
    const SlotIndex attended = linear_backward(middle, layer.attended, layer.wo);
    const Slots qkv =
        run("flash_attention_backward", {attended, layer.q, layer.k, layer.v, layer.attended}, {},
            {size(layer.q), size(layer.k), size(layer.v)}, 2.5 * attention_time());
    const SlotIndex k = rotate(qkv[1]);
    const SlotIndex q = rotate(qkv[0]);
    sum = linear_backward(qkv[2], layer.first.output, layer.wv);
    run("add_", {linear_backward(k, layer.first.output, layer.wk)}, {sum});
    run("add_", {linear_backward(q, layer.first.output, layer.wq)}, {sum});
    return map("add", {middle, norm_backward(sum, layer.first)});
  }

  void for_each(std::string_view name, const std::vector<Part>& reads,
                const std::vector<Part>& writes, Part creates = nullptr) {
    for (auto next = parameters_.begin(); next != parameters_.end();) {
      auto first = next;
      Slots read;
      Slots written;
      std::vector<Bytes> sizes;
      for (Bytes bytes = 0; next != parameters_.end() && bytes + size(next->weight) <= kChunk;
           ++next) {
        bytes += size(next->weight);
        for (const Part part : reads) read.push_back(*next.*part);
        for (const Part part : writes) written.push_back(*next.*part);
        if (creates != nullptr) sizes.push_back(size(next->weight));
      }
      for (const SlotIndex slot : run(name, read, written, sizes)) *first++.*creates = slot;
    }
  }

  void update() {
    using P = Parameter;
    for (P& parameter : parameters_) {
      parameter.mean = add_slot({{.size = size(parameter.weight)}});
      parameter.variance = add_slot({{.size = size(parameter.weight)}});
    }
    if (model_.update == Llama::Update::kFused) {
      for_each("_fused_adamw_", {&P::grad}, {&P::weight, &P::mean, &P::variance});
    } else {
      for_each("_foreach_mul_", {}, {&P::weight});
      for_each("_foreach_lerp_", {&P::grad}, {&P::mean});
      for_each("_foreach_mul_", {}, {&P::variance});
      for_each("_foreach_addcmul_", {&P::grad}, {&P::variance});
      for_each("_foreach_sqrt", {&P::variance}, {}, &P::root);
      for_each("_foreach_div_", {}, {&P::root});
      for_each("_foreach_add_", {}, {&P::root});
      for_each("_foreach_addcdiv_", {&P::mean, &P::root}, {&P::weight});
      for (const P& parameter : parameters_) trace_.slots[parameter.root].end = trace_.size();
    }
    for (const P& parameter : parameters_) trace_.slots[parameter.grad].end = trace_.size();
  }

  const Llama& model_;
  const Bytes width_;  // of the residual stream
  Trace trace_;
  std::vector<Parameter> parameters_;
  bool forward_ = true;
};

}  // namespace

Trace Llama::record() const { return Builder(*this).build(); }

}  // namespace ebbtide
