#include "backends/device/read_checker.h"

namespace ebbtide {
namespace {

constexpr int kTrials = 4;
constexpr Hash kClaim = 0x72656164;  // keeps its signatures apart from those of other proofs

using Mode = ReadChecker::Check::Mode;

}  // namespace

ReadChecker::Check ReadChecker::begin(Hash signature, std::vector<Operand> reads, bool known) {
  Check check{.signature = mix(signature, kClaim), .reads = std::move(reads)};
  Prover& prover = context_.engine.session().prover();
  if (check.reads.empty() || !context_.engine.recomputes()) return check;
  switch (prover.verdict(check.signature)) {
    case Prover::Verdict::kUntried:
      check.mode = Mode::kTrial;
      break;
    case Prover::Verdict::kProved:
      check.mode = !known || prover.is_check_due(check.signature) ? Mode::kChecked : Mode::kTrusted;
      break;
    case Prover::Verdict::kFailed:
      break;
  }
  return check;
}

// Empty if the engine has given the storage back since.
os::Span ReadChecker::bytes_of(const Operand& operand) const {
  const Storage* storage = context_.storages().find(operand.bytes.data);
  std::byte* data = storage != nullptr ? context_.blocks.of(*storage).data() : nullptr;
  return data != nullptr ? os::Span{data, operand.bytes.size} : os::Span{};
}

void ReadChecker::before_kernel(Operation& operation, Check& check) {
  if (check.mode != Mode::kTrial && check.mode != Mode::kChecked) return;
  for (const Operand& read : check.reads) {
    const os::Span bytes = bytes_of(read);
    check.digests.push_back(bytes.size > 0 ? verifier_.expect(operation, bytes) : nullptr);
  }
}

void ReadChecker::after_kernel(Operation& operation, const Check& check) {
  if (!context_.engine.recomputes()) return;
  bool unchanged = true;
  for (std::size_t i = 0; i < check.digests.size(); ++i) {
    const os::Span bytes = bytes_of(check.reads[i]);
    if (!check.digests[i] || bytes.size == 0) continue;
    if (check.mode == Mode::kTrial) {
      const Hash after = verifier_.digest(operation, bytes);
      unchanged = unchanged && check.digests[i]->value == after;
      continue;
    }
    // A write by a nested operator was seen, and so did no harm.
    const Pin* pin = operation.pin_of(*context_.storages().find(check.reads[i].bytes.data));
    if (pin != nullptr && pin->written) continue;
    verifier_.confirm(operation, check.digests[i], bytes.data, ReplayChecker::Claim::kOnlyReads);
  }
  if (check.mode == Mode::kTrial && (!unchanged || ++trials_[check.signature] >= kTrials)) {
    context_.engine.session().prover().note(check.signature, operation.info.name, unchanged);
  }
}

}  // namespace ebbtide
