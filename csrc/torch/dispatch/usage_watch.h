// Which devices a program uses, as its operators show. It asks no driver anything.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>

#include "dispatch/operator_traits.h"

namespace pybind11 {
class module_;
}

namespace ebbtide {

// Where a first use is still reported to Python, which may then put a budget there.
enum class Watched : std::uint8_t { kNothing, kAccelerators, kAllDevices };
inline std::atomic<Watched> watched_devices{Watched::kNothing};

// Whether a typed hook must box this call, so that `watch_usage` sees it.
template <typename... Arguments>
bool usage_matters(c10::DispatchKeySet keys, const Arguments&... arguments) {
  const auto names_another_device = []<typename Value>([[maybe_unused]] const Value& value) {
    if constexpr (std::is_same_v<Value, std::optional<c10::Device>>) {
      return value && !value->is_cpu() && !value->is_meta();
    }
    return false;
  };
  using enum c10::BackendComponent;
  const c10::BackendComponent backend = keys.highestBackendKey();
  return (backend != CPUBit && backend != MetaBit && backend != InvalidBit) ||
         (names_another_device(arguments) || ...) ||
         watched_devices.load(std::memory_order_relaxed) == Watched::kAllDevices;
}

// Notes on which devices backward passes run, and reports each watched device's first use: a large
// tensor on an accelerator, and on the CPU any large tensor, or else a large result that is saved
// for backward.
//
// `hook` is the calling hook again. Returns whether it was called, and so the operator has run.
// An error from Python's callback is the operator's, and the next use is reported again, as it is
// if the callback returns False.
bool watch_usage(const OperatorTraits& traits, c10::Stack& stack, c10::function_ref<void()> hook);

void bind_usage(pybind11::module_& module);

}  // namespace ebbtide
