#pragma once

#include "backends/device/verifier.h"

namespace ebbtide {

// Notices that native code has written a storage outside any operator, where the framework gives
// no notice of that. Recipes and clean copies would otherwise bring back the bytes from before.
//
// A storage is *sealed* with a digest, which an operator's write breaks. In the first steps, and in
// the first few of a new kind, every storage is sealed. Each use and each eviction then waits for a
// new digest, so one that differs is simply swapped from then on. If one ever does, that goes on
// for the whole session. Otherwise only clean copies and chains' leaves are still checked, with no
// wait, and a difference is an error. The ReplayChecker covers what is dropped.
//
// On any framework, it checks the clean copies of storages that were read on trust in that way.
//
// Not thread-safe: the engine's lock covers it, and is held during those waits.
class WriteDetector {
 public:
  // Stands in `unproved` for a write to a storage that has no recipe.
  static constexpr const char* kNativeCode = "native code outside any operator";

  WriteDetector(DeviceContext& context, Verifier& verifier, bool needed)
      : context_(context), verifier_(verifier), needed_(needed) {}

  void on_new_leaf(Storage& storage);
  // Of resident storages.
  void before_use(Storage& storage);
  void after_use(Storage& storage);
  // Throws NoRoom if the storage may not be dropped after all.
  void before_drop(Storage& storage);
  void before_swap_out(Storage& storage);

  void end_step();
  void restart();

 private:
  bool is_active() const;
  bool is_proving() const;
  // These two return false if there is no room for a digest, or the bytes have changed.
  bool seal(Storage& storage);
  bool verify(Storage& storage);
  void note_write(Storage& storage);

  DeviceContext& context_;
  Verifier& verifier_;
  const bool needed_;
  int proved_steps_ = 0;
  bool seen_write_ = false;
};

}  // namespace ebbtide
