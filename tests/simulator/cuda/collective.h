// Moving and combining buffers between devices, with the least order that NCCL promises.
#pragma once

#include "simulator/core/machine.h"

namespace ebbtide::sim {

// Folds a buffer of numbers into another of the same size.
using Combine = void (*)(Span total, const std::byte* operand);

struct Collective {
  // A part of one rank's result: the same bytes of each sender's input, combined in that order.
  struct Piece {
    Span target;
    std::vector<size_t> senders;
    size_t offset = 0;
  };
  struct Rank {
    StreamId stream;
    // Empty if it sends nothing.
    Span input = {};
    std::vector<Piece> result = {};
  };

  std::string_view name;
  Combine combine;
  std::vector<Rank> ranks;
};

// Queues a kernel that reads each input, and one that writes each piece once its senders have read.
// Nothing else is ordered: a sender's stream goes on without waiting for any receiver.
void launch_collective(Machine& machine, const Collective& collective);

}  // namespace ebbtide::sim
