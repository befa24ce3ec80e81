#pragma once

#include <variant>

#include "replay/kernel_settings.h"
#include "rows/row_call.h"

namespace ebbtide {

struct Version;

// One operator of a chain, and where its arguments' bytes come from. It never changes, so chains
// share their earlier operators.
struct RowNode {
  // A leaf lives as long as the recipe or the RowInputs that the chain belongs to. Only a chain
  // that runs at once reads a storage directly. Nothing stands for an argument that is not read.
  using Source = std::variant<std::monostate, std::shared_ptr<const RowNode>, const Version*,
                              c10::Storage, Snapshot, DeviceSnapshot>;

  RowCall call;
  std::vector<Source> sources;  // for each argument
  RecordedSettings settings;    // the same throughout a chain
  int depth = 1;
};

}  // namespace ebbtide
