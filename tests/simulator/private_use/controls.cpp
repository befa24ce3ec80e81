// What the Python package calls, through ctypes. It checks the arguments, so nothing here throws.
#include "simulator/private_use/backend.h"
#include "simulator/private_use/generator.h"

namespace sim = ebbtide::sim;

namespace {
std::atomic<double> memory_fraction = 1;
}  // namespace

extern "C" {

void sim_install() {
  sim::register_guard();
  sim::register_host_allocator();
  sim::register_hooks();
  sim::register_tensor_operators();
  sim::register_kernels();
}

void sim_set_memory_fraction(double fraction) {
  memory_fraction = fraction;
  const auto total = static_cast<double>(sim::machine()->config().total);
  sim::plain_allocator().set_cap(static_cast<size_t>(fraction * total));
}

double sim_memory_fraction() { return memory_fraction; }

void sim_get_random_state(uint64_t* seed, uint64_t* offset) {
  at::Generator generator = sim::default_generator();
  const std::lock_guard lock(generator.mutex());
  *seed = generator.current_seed();
  *offset = generator.get_offset();
}

void sim_set_random_state(uint64_t seed, uint64_t offset) {
  at::Generator generator = sim::default_generator();
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(seed);
  generator.set_offset(offset);
}

}  // extern "C"
