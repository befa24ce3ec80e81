#include "replay/generators.h"

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include "engine_registry.h"

namespace ebbtide {
namespace {

std::atomic<std::uint64_t> rng_uses_started{0};
std::atomic<std::uint64_t> rng_uses_finished{0};
thread_local constinit int rng_depth = 0;

}  // namespace

// One that another calls is part of that one.
RngUse::RngUse()
    : outermost_(rng_depth++ == 0),
      number_(outermost_ ? ++rng_uses_started : rng_uses_started.load()),
      alone_(rng_uses_finished + 1 == number_) {}

RngUse::~RngUse() {
  --rng_depth;
  if (outermost_) ++rng_uses_finished;
}

void RngUse::save_generator(const OperatorTraits& traits, c10::ArrayRef<c10::IValue> arguments,
                            c10::Device device) {
  if (device.is_cpu() && !(traits.repeatable && traits.repeatable->generator >= 0)) return;
  const auto* given = std::ranges::find_if(arguments, &c10::IValue::isGenerator);
  at::Generator generator = given != arguments.end() ? given->toGenerator()
                                                     : at::globalContext().defaultGenerator(device);
  if (!generator.defined() || generator.device().type() != device.type()) return;
  const std::lock_guard lock(generator.mutex());
  saved_ = generator.clone();
  used_ = generator;
}

std::optional<at::Generator> RngUse::generator() const {
  return alone_ && rng_uses_started == number_ ? saved_ : std::nullopt;
}

void RngUse::rewind() {
  if (!used_ || !saved_) return;
  const EngineWork own;
  const std::lock_guard lock(used_->mutex());
  const at::Tensor state = saved_->get_state();
  // Setting CUDA's state makes cuDNN's recurrent layers draw a new seed, so it is not done in vain.
  if (!used_->get_state().equal(state)) used_->set_state(state);
}

std::recursive_mutex& device_rng_mutex(c10::Device device) {
  static auto* const mutexes =
      new std::array<std::recursive_mutex, EngineRegistry::kMostAccelerators>;
  return mutexes->at(device.index());
}

DefaultRngOverride::DefaultRngOverride(c10::Device device, const at::Generator& state)
    : alone_(device_rng_mutex(device)), generator_(at::globalContext().defaultGenerator(device)) {
  static std::atomic<bool> swaps = true;
  const std::lock_guard lock(generator_.mutex());
  try {
    if (swaps) own_state_ = generator_.graphsafe_get_state();
  } catch (const c10::Error&) {
    swaps = false;
  }
  if (own_state_) {
    generator_.graphsafe_set_state(state.clone());
  } else {
    own_bytes_ = generator_.get_state();
    generator_.set_state(state.get_state());
  }
}

DefaultRngOverride::~DefaultRngOverride() {
  const std::lock_guard lock(generator_.mutex());
  own_state_ ? generator_.graphsafe_set_state(*own_state_) : generator_.set_state(own_bytes_);
}

}  // namespace ebbtide
