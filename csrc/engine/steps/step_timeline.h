#pragma once

#include <memory>
#include <vector>

#include "engine/tier.h"

namespace ebbtide {

// The first four happen to a storage. The last two hold up the program.
enum class Activity { kSwapOut, kSwapIn, kDrop, kRebuild, kStall, kReplay };

// Is told when the engine starts something, under the engine's lock and on any thread. What it
// returns dies when that thread is done with it.
using Observer = std::shared_ptr<void> (*)(Activity activity, Bytes size);

// Where in the program an operator comes from. Only the framework gives these numbers a meaning.
struct Origin {
  int phase = -1;
  int site = -1;
  int model = -1;
  std::int64_t call = -1;
  std::int64_t node = -1;
};

// What really happens in a step, for reports. Nothing that the engine does depends on it. Its times
// are on the tier's clock. Not thread-safe: the engine's lock covers it.
class StepTimeline {
 public:
  struct Operator {
    Interval time;
    Bytes allocated = 0;  // after it
    Bytes reserved = 0;
    Origin origin{};
  };
  struct Entry {
    Activity activity = Activity::kStall;
    Reason reason = Reason::kDemand;
    StorageId storage = StorageId::kNone;
    Bytes size = 0;
    Seconds asked = 0;  // a transfer waits its turn
    Interval time{};
  };
  // An eviction of the plan, for the positions [from, until), whether or not it was carried out.
  struct Intent {
    StorageId storage = StorageId::kNone;
    bool drop = false;
    bool to_disk = false;
    OpIndex from = 0;
    OpIndex until = kAfterStep;
  };
  struct Step {
    Interval time;
    std::vector<StorageId> away{};  // at its start
    std::vector<Operator> operators{};
    std::vector<Entry> entries{};
    std::vector<Intent> intents{};
    std::vector<std::pair<StorageId, TensorForm>> forms{};
    bool overflowed = false;
  };

  StepTimeline(const Tier& tier, Observer observer) : tier_(tier), observer_(observer) {}

  Seconds clock() const { return tier_.clock(); }
  [[nodiscard]] std::shared_ptr<void> announce(Activity activity, Bytes size = 0) const {
    return observer_ != nullptr ? observer_(activity, size) : nullptr;
  }

  // Outside these two, it records nothing. `most` bounds the entries, and the intents.
  void open(std::vector<StorageId> away, std::size_t most);
  Step close();

  // One for each operator of the trace.
  OpIndex begin_operator();
  void end_operator(Bytes allocated, Bytes reserved);
  void set_origin(OpIndex op, const Origin& origin) { step_.operators[op].origin = origin; }

  // Once for each storage, when it is freed or the step ends.
  void describe(const Storage& storage) noexcept;

  void add(const Entry& entry) noexcept;
  // For something that began at `start` and ends now.
  void add(Activity activity, Seconds start) noexcept;
  // It starts at the next operator to end, and `lasts` that many.
  void intend(StorageId storage, bool drop, bool to_disk, OpIndex lasts) noexcept;

 private:
  template <typename Item>
  void append(std::vector<Item>& items, const Item& item) noexcept;

  const Tier& tier_;
  const Observer observer_;
  Step step_;
  std::size_t most_ = 0;  // 0 while it is closed
  OpIndex ended_ = 0;
};

}  // namespace ebbtide
