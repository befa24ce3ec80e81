#include "backends/cpu/pages/grouped_transfer.h"

#include <algorithm>

namespace ebbtide {
namespace {

// Returns whether the step worked.
template <typename Step>
bool attempt(std::exception_ptr& error, Step step) noexcept {
  try {
    step();
    return true;
  } catch (...) {
    error = std::current_exception();
    return false;
  }
}

template <typename Copy>
bool try_shared(Copy copy) noexcept {
  std::exception_ptr ignored;
  return attempt(ignored, copy);
}

}  // namespace

void swap_out_together(std::span<BlockMove> moves, SpillFile& file) {
  std::vector<BlockMove*> dirty;
  std::vector<os::Span> spans;
  dirty.reserve(moves.size());
  spans.reserve(moves.size());
  for (BlockMove& move : moves) {
    attempt(move.error, [&] {
      move.block->begin_swap_out();
      if (move.block->extent()) return void(move.block->finish_swap_out(file));
      dirty.push_back(&move);
      spans.push_back(move.block->span());
    });
  }
  std::vector<Extent> extents;
  const bool stored = dirty.size() > 1 && try_shared([&] { extents = file.store(spans); });
  for (std::size_t i = 0; i < dirty.size(); ++i) {
    PageBlock& block = *dirty[i]->block;
    if (stored) block.extent().emplace(std::move(extents[i]));
    if (attempt(dirty[i]->error, [&] { block.finish_swap_out(file); })) {
      dirty[i]->carried = block.size();
    }
  }
}

void swap_in_together(std::span<BlockMove> moves) {
  struct Load {
    BlockMove* move;
    PageBlock::Arrival arrival;

    const Extent& extent() const { return *move->block->extent(); }
  };
  std::vector<Load> loads;
  loads.reserve(moves.size());
  for (BlockMove& move : moves) {
    attempt(move.error, [&] { loads.push_back({&move, move.block->begin_swap_in()}); });
  }
  std::ranges::sort(loads, {}, [](const Load& load) { return load.extent().offset(); });

  const auto apart = [](const Load& one, const Load& next) {
    return !one.arrival.in_file || !next.arrival.in_file || !next.extent().follows(one.extent());
  };
  for (std::span<Load> rest = loads; !rest.empty();) {
    std::size_t count = 1;
    while (count < rest.size() && !apart(rest[count - 1], rest[count])) ++count;
    const std::span<Load> run = rest.first(count);
    rest = rest.subspan(count);

    const bool filled = count > 1 && try_shared([&] {
                          std::vector<os::Span> spans;
                          for (const Load& load : run) spans.push_back(load.arrival.frames.span());
                          run.front().extent().read(spans);
                        });
    for (Load& load : run) {
      BlockMove& move = *load.move;
      load.arrival.filled = filled;
      if (attempt(move.error, [&] { move.block->finish_swap_in(std::move(load.arrival)); })) {
        move.carried = move.block->size();
      }
    }
  }
}

}  // namespace ebbtide
