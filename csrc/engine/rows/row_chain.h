#pragma once

#include <memory>

#include "base/units.h"

namespace ebbtide {

struct RowNode;  // the framework's: one operator of a chain
struct Version;

// Row-wise operators that run together, a block of rows at a time, so that only the last one's
// result is ever whole. Its *leaves* are the large storages that it reads and does not compute.
class RowChain {
 public:
  // For a longer chain to build on.
  virtual std::shared_ptr<const RowNode> root() const = 0;
  virtual Bytes result_bytes() const = 0;
  // What one block takes while it is computed.
  virtual Bytes scratch_bytes() const = 0;
  // Whether the result can take that leaf's place: no block reads what an earlier one wrote.
  virtual bool can_overwrite(const Version& leaf) const = 0;

 protected:
  ~RowChain() = default;
};

}  // namespace ebbtide
