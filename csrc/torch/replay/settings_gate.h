#pragma once

namespace ebbtide {

// A replay may have to put back a setting that all threads share, such as TF32 or cuDNN's flags.
// This keeps the kernels of other threads, and so of other devices, from running under it.
class SettingsGate {
 public:
  // Held around whatever reads those settings. It nests.
  class Pass {
   public:
    Pass();
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();
  };

  // Held, within a pass, while they are changed. It waits for the other passes, but not for more
  // than a second. By then a built-in kernel has read its settings, and a kernel in Python is
  // stopped: the rebuild holds the GIL.
  class Closed {
   public:
    Closed();
    Closed(const Closed&) = delete;
    Closed& operator=(const Closed&) = delete;
    ~Closed();
  };
};

}  // namespace ebbtide
