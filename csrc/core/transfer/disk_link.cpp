#include "transfer/disk_link.h"

#include <algorithm>
#include <cstring>

namespace ebbtide {

EventPtr DiskLink::swap_out(Block& block) {
  return out_.submit([this, &block] {
    const Seconds start = now();
    if (const Bytes written = block.swap_out(*file_); written > 0) count(outbound_, written, start);
  });
}

EventPtr DiskLink::swap_in(Block& block, Stream::Urgency urgency) {
  return in_.submit(
      [this, &block] {
        const Seconds start = now();
        block.swap_in();
        count(inbound_, block.span().size, start);
      },
      urgency);
}

void DiskLink::count(Traffic& traffic, Bytes bytes, Seconds start) {
  // A process that was stopped in mid-transfer says nothing about the disk.
  constexpr double kSlowest = 10.0 * kMiB;
  const Seconds longest = 0.01 + static_cast<double>(bytes) / kSlowest;
  const std::lock_guard lock(mutex_);
  traffic.bytes += bytes;
  traffic.seconds += std::min(now() - start, longest);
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
  std::vector<std::unique_ptr<Block>> blocks(std::max<Bytes>(size / kBlock, 1));
  for (auto& block : blocks) {
    block = Block::allocate(memory, kBlock);
    std::memset(block->span().data, 1, kBlock);
    link.swap_out(*block)->wait();
  }
  for (auto& block : blocks) {
    link.swap_in(*block, Stream::Urgency::kInOrder)->wait();
    block.reset();
  }
  const auto rate = [](Traffic sum) { return static_cast<double>(sum.bytes) / sum.seconds; };
  return {.write = rate(link.outbound()), .read = rate(link.inbound()), .direct = file->direct()};
}

}  // namespace ebbtide
