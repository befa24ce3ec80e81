// What the Python package calls, through ctypes. It checks the arguments, so nothing here throws.
#include "simulator/torch/backend.h"
#include "simulator/torch/generator.h"

namespace sim = ebbtide::sim;

#pragma GCC visibility push(default)
extern "C" {

void sim_install() {
  sim::register_guard();
  sim::register_host_allocator();
  sim::register_hooks();
  sim::register_tensor_operators();
  sim::register_kernels();
  sim::register_autocast();
}

void sim_configure(size_t capacity, int schedule, uint64_t seed, size_t scale, bool hollow,
                   const sim::Speeds* speeds) {
  sim::device().configure(
      {capacity, static_cast<sim::Schedule>(schedule), seed, scale, hollow, *speeds});
  sim::capturing = false;
  sim::workspace_failures = 0;
}

// One a line. The text lasts until this thread's next call.
const char* sim_races() {
  thread_local std::string text;
  text.clear();
  for (const std::string& race : sim::device().races()) text += race + '\n';
  return text.c_str();
}

void sim_counters(sim::Counters* counters) { *counters = sim::device().counters(); }
uint64_t sim_workspace_failures() { return sim::workspace_failures; }
double sim_now() { return sim::device().now(); }
void sim_advance(double seconds) { sim::device().advance(seconds); }

void sim_host_access(const void* data, size_t size, bool write) {
  sim::device().host_access({data, size}, write ? sim::Access::kWrite : sim::Access::kRead);
}

size_t sim_take_memory(size_t bytes) { return sim::device().take_memory(bytes); }
void sim_give_back_memory() { sim::device().give_back_memory(); }
void sim_fail_allocation(uint64_t nth, uint64_t count) {
  sim::device().fail_allocation(nth, count);
}
void sim_fail_pinning_after(size_t bytes) { sim::device().fail_pinning_after(bytes); }
void sim_set_capturing(bool capturing) { sim::capturing = capturing; }
bool sim_capturing() { return sim::capturing; }
void sim_set_memory_fraction(double fraction) { sim::device().set_memory_fraction(fraction); }
double sim_memory_fraction() { return sim::device().memory_fraction(); }
void sim_empty_pinned_cache() { sim::device().empty_pinned_cache(); }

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
#pragma GCC visibility pop
