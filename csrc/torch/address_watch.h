#pragma once

#include <utility>

#include "compat.h"

namespace ebbtide {

// Makes a storage call a function before it gives out a mutable pointer, where torch can do that.
class AddressWatch {
 public:
  explicit AddressWatch(void (*on_taken)(c10::StorageImpl*)) : on_taken_(on_taken) {}

  void set(c10::StorageImpl& storage, bool watched) {
    if (watched) {
      watching_ = compat::try_set_materializer(storage, on_taken_) || watching_;
    } else if (std::exchange(watching_, false)) {
      compat::clear_materializer(storage);
    }
  }

 private:
  void (*on_taken_)(c10::StorageImpl*);
  bool watching_ = false;  // or else the storage's slot is free, or is copy-on-write's
};

}  // namespace ebbtide
