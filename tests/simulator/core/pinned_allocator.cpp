#include "simulator/core/pinned_allocator.h"

#include <bit>

namespace ebbtide::sim {

void* PinnedAllocator::allocate(size_t size) {
  if (size == 0) return nullptr;
  const size_t rounded = std::bit_ceil(size);
  std::byte* data = nullptr;
  for (auto it = cached_.lower_bound(rounded); it != cached_.end() && it->first == rounded; ++it) {
    if (!driver_.query(it->second.reusable)) continue;
    data = it->second.data;
    cached_.erase(it);
    break;
  }
  if (data == nullptr) data = driver_.malloc(Space::kPinned, rounded);
  if (data == nullptr) {
    throw PinningFailed("sim error: out of memory. Could not pin " + std::to_string(rounded) +
                        " bytes, with " + std::to_string(driver_.counters().pinned_bytes) +
                        " pinned already.");
  }
  allocated_[data] = {size, {}};
  driver_.checker().allocate({data, size});
  return data;
}

void PinnedAllocator::free(void* data) {
  if (data == nullptr) return;
  const auto node = allocated_.extract(data);
  if (node.empty()) {
    return driver_.checker().report({"the host", std::nullopt, driver_.host_clock()}, "frees",
                                    {data, 0}, "which is not a pinned allocation");
  }
  const Block& block = node.mapped();
  Event reusable{driver_.host_clock()};
  for (const StreamId user : block.users) {
    const Event event = driver_.record(user);
    reusable.clock.join(event.clock);
    reusable.time = std::max(reusable.time, event.time);
  }
  driver_.retire_block(std::nullopt, reusable.clock, {data, block.requested});
  cached_.emplace(std::bit_ceil(block.requested),
                  Cached{static_cast<std::byte*>(data), std::move(reusable)});
}

bool PinnedAllocator::record_stream(const void* data, StreamId stream) {
  const auto found = allocated_.find(data);
  if (found == allocated_.end()) return false;
  std::erase(found->second.users, stream);
  found->second.users.push_back(stream);
  return true;
}

// A block whose streams have not passed its free stays cached. Unpinning waits for the device.
void PinnedAllocator::empty_cache() {
  std::vector<std::pair<std::byte*, size_t>> idle;
  std::erase_if(cached_, [&](const auto& entry) {
    if (!driver_.query(entry.second.reusable)) return false;
    idle.emplace_back(entry.second.data, entry.first);
    return true;
  });
  if (!idle.empty()) driver_.synchronize(driver_.record_all());
  for (const auto& [data, size] : idle) driver_.free(Space::kPinned, data, size);
}

}  // namespace ebbtide::sim
