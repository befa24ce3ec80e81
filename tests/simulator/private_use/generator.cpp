#include "simulator/private_use/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "simulator/kernels/host_kernels.h"
#include "simulator/private_use/backend.h"

namespace ebbtide::sim {
namespace {

class CountingGenerator final : public c10::GeneratorImpl {
 public:
  CountingGenerator() : GeneratorImpl(torch_device(), c10::DispatchKeySet(kDispatchKey)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "a state has ", sizeof(State), " bytes, not ",
                state.numel());
    std::memcpy(&state_, state.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({int64_t{sizeof(State)}}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(State));
    return state.getIntrusivePtr();
  }

 private:
  struct State {
    uint64_t seed;
    uint64_t offset;
  };

  GeneratorImpl* clone_impl() const override {
    auto* clone = new CountingGenerator;
    clone->state_ = state_;
    return clone;
  }

  State state_{c10::default_rng_seed_val, 0};
};

}  // namespace

at::Generator make_generator() { return at::make_generator<CountingGenerator>(); }

const at::Generator& default_generator() {
  static const auto* const instance = new at::Generator(make_generator());
  return *instance;
}

uint64_t draw_from(const std::optional<at::Generator>& given) {
  at::Generator generator = given && given->defined() ? *given : default_generator();
  TORCH_CHECK(generator.device().type() == kDeviceType,
              "Expected a 'sim' device type for generator but found '", generator.device(), "'");
  const std::lock_guard lock(generator.mutex());
  generator.set_offset(generator.get_offset() + 4);
  return seed_at(generator);
}

}  // namespace ebbtide::sim
