#pragma once

#include <utility>

#include "trace/recorder.h"

namespace ebbtide {

// A step of a chain of layers: forward, backward, then an update of each weight. Weight i is
// storage i + 1, and activations are numbered from `first_activation`.
struct Chain {
  int layers = 24;
  Bytes weight = 2 * kMiB;
  Bytes activation = 16 * kMiB;
  Seconds op_seconds = 0.05;
  std::uint64_t first_activation = 1'000'000;
  bool repeatable = false;  // the forward operators

  StorageFacts weight_of(int layer) const {
    return {.id = StorageId{layer + std::uint64_t{1}}, .size = weight};
  }

  Trace record() const {
    Recorder recorder;
    std::uint64_t next = first_activation;
    const auto run = [&](Hash kind, const std::vector<StorageFacts>& arguments, Bytes creates) {
      recorder.begin_op("op", kind, static_cast<int>(arguments.size()));
      for (const StorageFacts& argument : arguments) recorder.add_use(argument, creates == 0);
      const StorageFacts result{.id = StorageId{next++}, .size = creates, .born = recorder.clock()};
      if (creates > 0) recorder.add_use(result, true);
      const bool forward = repeatable && kind == 2;
      if (forward) recorder.note_droppable(result, true);
      recorder.end_op(op_seconds, 0, 0, forward ? std::optional(op_seconds) : std::nullopt);
      return result;
    };
    std::vector<StorageFacts> saved{run(1, {}, activation)};
    for (int i = 0; i < layers; ++i) saved.push_back(run(2, {saved[i], weight_of(i)}, activation));
    StorageFacts gradient = saved.back();
    for (int i = layers - 1; i >= 0; --i) {
      const StorageFacts earlier = run(3, {gradient, saved[i], weight_of(i)}, activation);
      recorder.note_free(std::exchange(gradient, earlier));
      recorder.note_free(saved[i]);
    }
    recorder.note_free(gradient);
    for (int i = 0; i < layers; ++i) run(4, {weight_of(i)}, 0);
    return recorder.finish();
  }
};

}  // namespace ebbtide
