// The operators that may be replayed. No tag says which give the same bits every time, so this is
// an allowlist: any other operator runs once, and its results are kept or swapped.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "engine/recompute/replay.h"

namespace ebbtide {

struct Repeatable {
  c10::OperatorHandle op;  // to replay: for a random one, the overload that takes a generator
  bool in_place = false;
  int changed_argument = 0;  // if so
  int output_argument = -1;  // which it fills without reading, as `out`
  // If in place, kAll holds only for the part that this argument covers.
  Recording::Defines defines = Recording::Defines::kAll;
  int generator = -1;              // its place among the arguments of `op`
  bool inserts_generator = false;  // because the overload that was called has none
  bool obeys_autocast = false;     // its kernel calls operators that autocast would change
  bool grouped = false;            // leaves the rows after its last group uninitialised
  bool fills_noise = false;        // RReLU: its second argument is its last result
  bool on_cpu = true;
  bool on_device = true;
  bool convolves = false;
  bool uses_default_rng = false;  // from the device's own generator, which it cannot be given

  // For a compiled kernel, which returns nothing: the tensors that it fills, and then those that it
  // changes.
  c10::Stack unreturned_results(const c10::Stack& arguments) const;
};

std::optional<Repeatable> as_repeatable(const c10::OperatorHandle& op);

// `list` has names with spaces between them.
bool among(std::string_view list, std::string_view name);
// `name` is that of the operator's functional form. Random operators do not count.
bool is_tagged_pointwise(const c10::OperatorHandle& op, std::string_view name);

}  // namespace ebbtide
