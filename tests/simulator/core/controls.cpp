// What _controls.py calls, through ctypes. It checks the arguments, so nothing here throws.
#include "simulator/core/shared_machine.h"

extern "C" {
using ebbtide::sim::machine;

void sim_configure(const ebbtide::sim::Config* config) { machine()->configure(*config); }
void sim_counters(ebbtide::sim::Counters* counters) { *counters = machine()->counters(); }
double sim_now() { return machine()->timeline().now(); }

// One a line. The text lasts until this thread's next call.
const char* sim_races() {
  thread_local std::string text;
  text.clear();
  const std::vector<std::string> races = machine()->checker().take_reports();
  for (const std::string& race : races) text += race + '\n';
  return text.c_str();
}

void sim_host_access(const void* data, size_t size, bool write) {
  using ebbtide::sim::Access;
  machine()->host_access({data, size}, write ? Access::kWrite : Access::kRead);
}

size_t sim_take_memory(size_t bytes, int device) { return machine()->memory().take(bytes, device); }
void sim_fail_malloc(uint64_t nth, uint64_t count, int device) {
  machine()->memory().inject({nth, count}, device);
}
void sim_fail_pinning_after(size_t bytes) { machine()->memory().fail_pinning_after(bytes); }
void sim_fail_copy(uint64_t nth, uint64_t count) { machine()->fail_copy({nth, count}); }
void sim_corrupt(const char* name, uint64_t nth) { machine()->corrupt(name, {nth, 1}); }
void sim_set_quirk(const char* name, int when, size_t bytes) {
  machine()->quirk = {name, static_cast<ebbtide::sim::Machine::Quirk::When>(when), bytes};
}
void sim_set_capturing(bool capturing) { machine()->capturing = capturing; }
bool sim_capturing() { return machine()->capturing; }

}  // extern "C"
