#pragma once

#include "backends/device/verifier.h"

namespace ebbtide {

// Decides whether to believe an operator that is not built in, when it declares that it only reads
// an argument. Such an argument keeps its recipe and its clean copy.
//
// In its first few calls all arguments still count as written, and the host compares their digests
// from before and after. If none has changed, it is trusted. Later calls are checked with no wait,
// and a difference is then an error. Not thread-safe: the engine's lock covers it.
class ReadChecker {
 public:
  // One call.
  struct Check {
    enum class Mode { kUntrusted, kTrial, kTrusted, kChecked };

    bool trusts() const { return mode >= Mode::kTrusted; }

    Mode mode = Mode::kUntrusted;
    Hash signature = 0;
    std::vector<Operand> reads{};
    std::vector<std::shared_ptr<Digest>> digests{};
  };

  ReadChecker(DeviceContext& context, Verifier& verifier)
      : context_(context), verifier_(verifier) {}

  // `signature` stands for the operator and its kind of arguments. If its code is `known`, only a
  // sample of the later calls is checked.
  Check begin(Hash signature, std::vector<Operand> reads, bool known);
  // Around the kernel, with its arguments in place. These may release the lock.
  void before_kernel(Operation& operation, Check& check);
  void after_kernel(Operation& operation, const Check& check);
  void restart() { trials_.clear(); }

 private:
  os::Span bytes_of(const Operand& operand) const;

  DeviceContext& context_;
  Verifier& verifier_;
  std::unordered_map<Hash, int> trials_;  // that it has passed
};

}  // namespace ebbtide
