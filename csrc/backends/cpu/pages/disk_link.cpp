#include "backends/cpu/pages/disk_link.h"

#include <algorithm>
#include <cstring>

namespace ebbtide {

DiskLink::DiskLink(std::shared_ptr<SpillFile> file, Seconds linger)
    : file_(std::move(file)),
      largest_group_(file_ ? file_->largest_group() : 0),
      out_("ebbtide-out",
           batching(outbound_, linger, [this](Moves moves) { swap_out_together(moves, *file_); })),
      in_("ebbtide-in", batching(inbound_, linger, swap_in_together)) {}

bool DiskLink::is_small(const PageBlock& block) const {
  return !block.in_its_file() && block.size() <= std::min(kLargestGrouped, largest_group_ / 2);
}

template <typename Move>
void DiskLink::measure(Traffic& traffic, std::int64_t blocks, Move move) {
  const auto unthrottled = [] { return now() - Throttle::waited_on_this_thread(); };
  const Seconds start = unthrottled();
  const Seconds processor_start = os::thread_time();
  const Bytes bytes = move();
  // A process that was stopped in mid-transfer says nothing about the disk.
  constexpr double kSlowest = 10.0 * kMiB;
  const std::lock_guard lock(mutex_);
  const double usual =
      traffic.seconds > 0 ? static_cast<double>(traffic.bytes) / traffic.seconds : 0;
  const Seconds longest = 0.01 + static_cast<double>(bytes) / std::max(kSlowest, usual / 10);
  traffic.bytes += bytes;
  if (bytes > 0) traffic.seconds += std::min(unthrottled() - start, longest);
  traffic.transfers += blocks;
  traffic.processor_seconds += os::thread_time() - processor_start;
}

WorkQueue::Batching DiskLink::batching(Traffic& traffic, Seconds linger,
                                       std::function<void(Moves)> move) {
  const auto run = [this, &traffic, move = std::move(move)](std::span<WorkQueue::Item> items) {
    std::vector<BlockMove> moves;
    moves.reserve(items.size());
    for (const WorkQueue::Item& item : items)
      moves.push_back({static_cast<PageBlock*>(item.subject)});
    measure(traffic, std::ssize(moves), [&] {
      move(moves);
      Bytes carried = 0;
      for (const BlockMove& one : moves) carried += one.carried;
      return carried;
    });
    for (std::size_t i = 0; i < items.size(); ++i) items[i].error = std::move(moves[i].error);
  };
  return {.size = largest_group_, .linger = linger, .run = run};
}

CompletionPtr DiskLink::swap_out(PageBlock& pages) {
  if (is_small(pages)) return out_.submit({.subject = &pages, .size = pages.size()});
  return out_.submit(
      [this, &pages] { measure(outbound_, 1, [&] { return pages.swap_out(*file_); }); });
}

CompletionPtr DiskLink::swap_in(PageBlock& pages, WorkQueue::Urgency urgency) {
  if (is_small(pages)) {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a small swapped block has one
    return in_.submit({.subject = &pages, .size = pages.size(), .key = pages.extent()->group()},
                      urgency);
  }
  return in_.submit([this, &pages] { measure(inbound_, 1, [&] { return pages.swap_in(); }); },
                    urgency);
}

Traffic DiskLink::outbound() const {
  const std::lock_guard lock(mutex_);
  return outbound_;
}

Traffic DiskLink::inbound() const {
  const std::lock_guard lock(mutex_);
  return inbound_;
}

DiskSpeed probe_disk(const std::string& folder, Bytes size) {
  constexpr Bytes kBlock = 16 * kMiB;
  Memory memory;
  memory.arena.set_cap(kBlock);
  const auto file = std::make_shared<SpillFile>(folder);
  DiskLink link(file);
  std::vector<std::unique_ptr<PageBlock>> blocks(std::max<Bytes>(size / kBlock, 1));
  for (auto& block : blocks) {
    block = PageBlock::allocate(memory, kBlock);
    std::memset(block->span().data, 1, kBlock);
    link.swap_out(*block)->wait();
  }
  for (auto& block : blocks) {
    link.swap_in(*block, WorkQueue::Urgency::kInOrder)->wait();
    block.reset();
  }
  const auto rate = [](Traffic sum) { return static_cast<double>(sum.bytes) / sum.seconds; };
  return {.write = rate(link.outbound()), .read = rate(link.inbound()), .direct = file->direct()};
}

}  // namespace ebbtide
