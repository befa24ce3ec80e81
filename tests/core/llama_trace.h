#pragma once

#include "plan/plan.h"

namespace ebbtide {

// An H100 on PCIe 5, at the figures that it reaches in practice.
inline constexpr Machine kH100{.write_speed = 55e9,
                               .read_speed = 55e9,
                               .latency = 10e-6,
                               .cost_per_transfer = 5e-6,
                               .cost_per_byte = 0,
                               .cost_per_drop = 2e-6,
                               .margin = 200e-6,
                               .trust = 0.9};

// A training step of a Llama in bfloat16 on that device, operator by operator. Each takes as long
// as its arithmetic or its memory traffic, whichever is longer.
struct Llama {
  enum class Update { kForeach, kFused, kFrozen };  // the first two are AdamW

  int layers = 8;
  Bytes tokens = 8192;
  Bytes sequence = 4096;
  Bytes hidden = 4096;
  Bytes inner = 14336;
  Bytes vocabulary = 8192;
  Update update = Update::kForeach;
  bool checkpointed = false;  // each layer runs again in backward, up to its last saved tensor

  Trace record() const;
};

}  // namespace ebbtide
