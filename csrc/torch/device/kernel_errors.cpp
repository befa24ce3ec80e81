#include "device/kernel_errors.h"

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/errors.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

struct NestedError {
  std::exception_ptr error;
  std::string message;
};

thread_local NestedError last_nested_error;

bool mentions(const std::string& message, std::string_view text) {
  return message.find(text) != std::string::npos;
}

// The caching allocators all say "Tried to allocate 20.00 MiB". Returns 0 if this one does not.
Bytes requested_size(const std::string& message) {
  constexpr std::string_view kLead = "Tried to allocate ";
  const std::size_t lead = message.find(kLead);
  if (lead == std::string::npos) return 0;
  char* unit = nullptr;
  double size = std::strtod(message.c_str() + lead + kLead.size(), &unit);
  const std::size_t power = *unit == ' ' ? std::string_view("bKMGT").find(unit[1]) : 0;
  if (power != std::string_view::npos) size = std::ldexp(size, 10 * static_cast<int>(power));
  return static_cast<Bytes>(std::clamp(size, 0.0, 0x1p56));
}

// They go on with ". GPU 1 has a total capacity" or "(NPU 1; ".
bool comes_from(const std::string& message, c10::Device device, bool if_unnamed) {
  if (mentions(message, "DefaultCPUAllocator")) return false;
  for (const std::string_view lead : {". GPU ", "(GPU ", "(NPU "}) {
    const std::size_t found = message.find(lead);
    if (found == std::string::npos) continue;
    const char* digits = message.c_str() + found + lead.size();
    char* end = nullptr;
    const std::int64_t index = std::strtol(digits, &end, 10);
    if (end != digits) return index == device.index();
  }
  return if_unnamed;
}

void throw_if_no_room(const std::string& message, bool out_of_memory, const TorchDevice& device,
                      bool if_unnamed) {
  // Where NVML refuses it, as under MIG, an older CUDA allocator fails while it writes its report.
  const bool unreported =
      mentions(message, "NVML_SUCCESS") && mentions(message, "CUDACachingAllocator");
  if ((out_of_memory || unreported) && comes_from(message, device.id(), if_unnamed)) {
    throw NoRoom(message, requested_size(message), static_cast<const Device*>(&device));
  }
}

// With the GIL. Throws the engine's own error, if this is what Python made of it.
std::string message_unless_nested(const py::error_already_set& error) {
  auto message = py::str(error.value()).attr("encode")("utf-8", "replace").cast<std::string>();
  const NestedError nested = std::exchange(last_nested_error, {});
  if (nested.error && message == nested.message) std::rethrow_exception(nested.error);
  return message;
}

void throw_if_ours(const py::error_already_set& error, const TorchDevice& device, bool if_unnamed) {
  const py::gil_scoped_acquire gil;
  if (!error.matches(PyExc_RuntimeError)) return;
  const std::string message = message_unless_nested(error);
  // Not its subclasses: BudgetError is one.
  const bool out_of_memory = error.type().is(py::module_::import("torch").attr("OutOfMemoryError"));
  throw_if_no_room(message, out_of_memory, device, if_unnamed);
}

}  // namespace

void rethrow_as_no_room(const TorchDevice& device, bool has_result) {
  try {
    throw;
  } catch (const c10::Error& error) {
    const bool out_of_memory = dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr;
    throw_if_no_room(error.what_without_backtrace(), out_of_memory, device, has_result);
    throw;
  } catch (const py::error_already_set& error) {
    throw_if_ours(error, device, has_result);
    throw;
  }
}

void rethrow_nested_error() {
  try {
    throw;
  } catch (const py::error_already_set& error) {
    const py::gil_scoped_acquire gil;
    if (error.matches(PyExc_RuntimeError)) message_unless_nested(error);
    throw;
  }
}

void remember_nested_error() {
  const auto remember = [](const std::exception& error) {
    last_nested_error = {.error = std::current_exception(), .message = error.what()};
  };
  try {
    throw;
  } catch (const NoRoom& error) {
    remember(error);
  } catch (const BudgetError& error) {
    remember(error);
  } catch (const SpillError& error) {
    remember(error);
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
    // It has no class of its own in Python.
  }
}

}  // namespace ebbtide
