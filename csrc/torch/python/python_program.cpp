#include "python/python_program.h"

#include <pybind11/pybind11.h>

#include <csignal>
#include <thread>

#include "os/sleepers.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

thread_local constinit int own_pauses = 0;

class GilPause final : public Pause {
 public:
  explicit GilPause(Seconds patience) {
    const Seconds deadline = now() + patience;
    for (const std::uint64_t thread : other_threads()) {
      std::optional<std::vector<os::Span>> buffers;
      while (!(buffers = os::buffers_of_sleeping_thread(thread)) && now() < deadline) {
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
      all_asleep_ = all_asleep_ && buffers;
      if (buffers) buffers_.insert(buffers_.end(), buffers->begin(), buffers->end());
    }
    ++own_pauses;
  }
  GilPause(const GilPause&) = delete;
  GilPause& operator=(const GilPause&) = delete;
  ~GilPause() override { --own_pauses; }

 private:
  static std::vector<std::uint64_t> other_threads() {
    std::vector<std::uint64_t> threads;
    for (PyThreadState* state = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
         state != nullptr; state = PyThreadState_Next(state)) {
      const auto thread = state->native_thread_id;
      if (thread != 0 && thread != PyThread_get_thread_native_id()) threads.push_back(thread);
    }
    return threads;
  }

  py::gil_scoped_acquire gil_;
};

// Once Python is finalizing, its other threads never run again.
class PythonProgram final : public Program {
 public:
  // Only the thread's own state may be read without the GIL.
  bool single_threaded() const override {
    const PyThreadState* own = Py_IsInitialized() != 0 ? PyGILState_GetThisThreadState() : nullptr;
    return own != nullptr && own->prev == nullptr && own->next == nullptr;
  }

  std::unique_ptr<Pause> pause(Seconds patience) override {
    if (Py_IsInitialized() == 0) return Program::pause(patience);
    return std::make_unique<GilPause>(patience);
  }

  void yield() override {
    if (own_pauses > 0 || Py_IsInitialized() == 0 || PyGILState_Check() == 0) return;
    const py::gil_scoped_release release;
    std::this_thread::yield();
  }

  // The program's own handler may not raise, and may use tensors. It runs after the operator.
  bool take_interrupt() override {
    if (Py_IsInitialized() == 0) return false;
    const py::gil_scoped_acquire gil;
    // Python code would take the signal itself, so this neither imports nor calls any.
    const py::handle signals = PyDict_GetItemString(PyImport_GetModuleDict(), "_signal");
    return signals && signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler")) &&
           PyOS_InterruptOccurred() != 0;
  }
};

}  // namespace

Program& python_program() {
  static auto* const instance = new PythonProgram;
  return *instance;
}

}  // namespace ebbtide
