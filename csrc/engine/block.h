#pragma once

#include "os/os.h"

namespace ebbtide {

// One storage's bytes, wherever they are. A link moves it. One thread at a time may call the
// methods, and one that throws leaves the block as it was.
class Block {
 public:
  virtual ~Block() = default;

  // What it takes of the top tier while it is resident.
  virtual Bytes size() const = 0;
  // Whether it is resident, and an eviction would need no write.
  virtual bool has_clean_copy() const = 0;

  // Of a resident block: frees the bytes.
  virtual void drop() = 0;
  // Of a dropped block: takes the bytes of `donor`, a resident one of its kind and size, which must
  // then die.
  virtual void refill(Block& donor) = 0;

  // One of these comes before each operator's use.
  virtual void prepare_read() = 0;
  virtual void prepare_write() = 0;
  // From now on it may change unseen at any time, so it is written at every eviction.
  virtual void expose() noexcept = 0;
  virtual bool exposed() const = 0;
};

}  // namespace ebbtide
