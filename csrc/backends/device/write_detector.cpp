#include "backends/device/write_detector.h"

#include "base/errors.h"

namespace ebbtide {
namespace {

// What is written at the end of one step shows in the next.
constexpr int kFirstSteps = 2;
// Some programs never repeat a step.
constexpr int kMostSteps = 8;

}  // namespace

// On standby there are no steps to prove, so nothing counts as unchanged.
bool WriteDetector::is_active() const {
  return needed_ && context_.engine.phase() >= Engine::Phase::kOpen;
}

bool WriteDetector::is_proving() const {
  if (!needed_) return false;
  return seen_write_ || proved_steps_ < kFirstSteps ||
         (proved_steps_ < kMostSteps && !context_.engine.session().tracker().on_track());
}

void WriteDetector::end_step() {
  if (needed_ && context_.engine.session().step_has_operators() && is_proving()) ++proved_steps_;
}

void WriteDetector::restart() {
  proved_steps_ = 0;
  seen_write_ = false;
}

void WriteDetector::before_use(Storage& storage) {
  if (!is_active() || !(is_proving() || storage.feeds_rows)) return;
  if (context_.blocks.of(storage).seal) {
    verify(storage);
  } else if (storage.writers == 0) {  // an operator may read and write one storage
    seal(storage);
  }
}

void WriteDetector::on_new_leaf(Storage& storage) {
  if (is_active() && storage.state == State::kResident) seal(storage);
}

void WriteDetector::after_use(Storage& storage) {
  if (is_active() && is_proving()) seal(storage);
}

void WriteDetector::before_drop(Storage& storage) {
  if (!needed_ || !is_proving() || !context_.blocks.of(storage).seal) return;
  if (!verify(storage)) throw NoRoom("its bytes are not known to be its recipe's", 0);
}

// An activation seldom leaves twice, so its copy is not worth a digest.
void WriteDetector::before_swap_out(Storage& storage) {
  DeviceBlock& block = context_.blocks.of(storage);
  if (!needed_ && !block.read_on_trust) return;
  const bool in_session = context_.engine.phase() >= Engine::Phase::kOpen;
  if (!in_session) block.seal.reset();
  if (block.has_clean_copy() && block.seal && verify(storage)) return;
  block.forget_copy();
  // The copy is of the bytes as they are now, whatever an older seal says.
  if (block.seal && is_proving()) verify(storage);
  const bool lasting = !storage.activation || !storage.version || !storage.version->recipe;
  if (in_session && lasting) seal(storage);
}

bool WriteDetector::seal(Storage& storage) {
  DeviceBlock& block = context_.blocks.of(storage);
  if (block.seal) return true;
  if (storage.held > 0 || block.exposed() || context_.running_kernels > 0) return false;
  try {
    ReplayChecker& checker = verifier_.checker();
    // It may have changed since that copy was made.
    if (block.has_clean_copy()) block.forget_copy();
    block.seal = checker.note_whole(block);
  } catch (const NoRoom&) {
    return false;
  }
  return true;
}

bool WriteDetector::verify(Storage& storage) {
  // An allocation that failed in here would be taken for one that a running kernel had swallowed.
  if (context_.running_kernels > 0) return false;
  DeviceBlock& block = context_.blocks.of(storage);
  try {
    ReplayChecker& checker = verifier_.checker();
    if (!is_proving()) {
      checker.compare(block.seal, block,
                      {.claim = ReplayChecker::Claim::kUnchanged,
                       .name = kNativeCode,
                       .step = verifier_.step()});
      return true;
    }
    const std::shared_ptr<Digest> now = checker.note_whole(block);
    checker.await_all();
    if (now->value == block.seal->value) return true;
  } catch (const NoRoom&) {
    return false;
  }
  note_write(storage);
  return false;
}

void WriteDetector::note_write(Storage& storage) {
  Engine& engine = context_.engine;
  seen_write_ = true;
  ++storage.writes;  // so that the running operator gets no recipe
  context_.blocks.of(storage).seal.reset();
  context_.storages().expose(storage);
  engine.session().trace_droppable(storage);

  const std::shared_ptr<Version> version = storage.version;
  const Recipe* recipe = version ? version->recipe.get() : nullptr;
  engine.session().prover().note_unproved(recipe != nullptr ? recipe->replay->info().name
                                                            : kNativeCode);
  if (!version) return;
  if (version->wanted > 0 || (recipe == nullptr && RecipeBook::has_dependents(*version))) {
    engine.fail_later(std::make_exception_ptr(cannot_rebuild(
        "native code has changed one of its inputs outside any operator, which this torch does "
        "not report")));
  }
  if (version->wanted == 0) engine.recomputer().invalidate_version(*version);
}

}  // namespace ebbtide
