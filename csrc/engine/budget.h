#pragma once

#include <algorithm>

#include "engine/framework.h"
#include "engine/session_options.h"
#include "engine/storage_table.h"
#include "plan/budget_model.h"

namespace ebbtide {

// Turns a budget for the whole top tier into a limit on resident storages, by measuring the rest.
class Budget {
 public:
  // For a refusal's message.
  struct Words {
    const char* tier;
    std::string place{};  // such as " on cuda:1"
    const char* below;
    const char* whole;          // what it is a budget for
    const char* overhead;       // what that holds besides large storages
    const char* out_of_memory;  // torch's own words, by which batch-size finders know the error
    // What binds before the budget does, if anything, and what to do about it.
    const char* obstacle = nullptr;
    const char* remedy = nullptr;
  };

  virtual void measure() = 0;
  virtual void measure_if_stale() = 0;
  // Slower, and right for a refusal.
  virtual void measure_fully() = 0;
  // Frees what it can of the overhead, before an operator is refused.
  virtual void release_overhead() {}
  // Measures, and learns from the step. `planned` says that it followed a plan that fits.
  virtual void end_step(bool planned) = 0;
  // Forgets the peaks so far.
  virtual void restart() = 0;
  // The tier's highest use since the last call.
  virtual Bytes take_peak() = 0;

  virtual Words words() const = 0;
  // Turns the sizes of what the framework leaves alone into what they take of the tier.
  virtual void recount(BytesByReason& /*left_alone*/, Framework& /*framework*/) {}
  // For a refusal: sentences on what lies behind the bytes that cannot be moved, each after a
  // space.
  virtual std::string explain(const BytesByReason& /*stuck*/) const { return {}; }

  // The parts of `overhead`, which is what no large storage takes.
  virtual BytesByReason break_down(Bytes overhead) const = 0;

  Bytes total() const { return size_.total; }
  // A second limit, on the storages that the session counts.
  Bytes storage_cap() const { return size_.storage_cap; }
  // Returns the size before.
  BudgetSize resize(const BudgetSize& size) {
    const BudgetSize before = std::exchange(size_, size);
    measure_fully();
    return before;
  }

  // A budget of "min" starts small, and grows where an operator would be refused.
  bool can_grow() const { return size_.total < size_.most; }
  Bytes most() const { return std::max(size_.total, size_.most); }
  void grow_to(Bytes wanted) {
    if (!can_grow() || wanted <= total()) return;
    size_.total = std::min(round_up(wanted, kMiB), size_.most);
    measure_fully();
  }
  // With a little to spare, so that it grows seldom. Returns whether it could.
  bool grow_by(Bytes lacking) {
    if (!can_grow()) return false;
    grow_to(total() + std::max<Bytes>(lacking, 0) + total() / 64);
    return true;
  }

  // These are as of the last measurement.
  const BudgetModel& model() const { return last_.model; }
  Bytes ceiling() const { return last_.ceiling; }
  Bytes reserved() const { return last_.reserved; }
  Bytes overhead() const { return model().overhead; }
  Bytes headroom() const { return model().headroom(ceiling()); }
  Bytes limit() const { return capped(room_ - last_.set_aside); }
  // The lowest limit since the last call. A trace has what was set aside as its operators' scratch.
  Bytes take_lowest_limit() { return std::exchange(lowest_limit_, capped(room_)); }

 protected:
  struct Measurement {
    BudgetModel model;
    Bytes ceiling = 0;               // the budget, or what the tier has to give if that is less
    Bytes reserved = 0;              // all that is in use
    Bytes other_limit = kUnlimited;  // on storages, which the system imposes
    Bytes set_aside = 0;             // for the scratch of running operators
  };

  Budget(BudgetModel::Kind kind, const SessionOptions& options, const StorageTable& storages)
      : storages_(storages),
        size_{options.budget, options.most, options.storage_cap},
        last_{.model = {.kind = kind}, .ceiling = options.budget},
        room_(options.budget) {}
  ~Budget() = default;

  const StorageTable& storages() const { return storages_; }
  void update(const Measurement& measured) {
    last_ = measured;
    room_ = std::min(model().limit(ceiling()), measured.other_limit);
    lowest_limit_ = std::min(lowest_limit_, capped(room_));
  }

 private:
  Bytes capped(Bytes room) const { return std::min(room, storage_cap() + storages_.outside()); }

  const StorageTable& storages_;
  BudgetSize size_;
  Measurement last_;
  Bytes room_;
  Bytes lowest_limit_ = 0;
};

}  // namespace ebbtide
