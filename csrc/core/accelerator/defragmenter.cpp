#include "accelerator/defragmenter.h"

#include "base/errors.h"
#include "runtime/log.h"

namespace ebbtide {
namespace {

DeviceBlock& block_of(const Storage& storage) { return static_cast<DeviceBlock&>(*storage.block); }

bool holds(os::Span range, const std::byte* address) {
  return !std::less()(address, range.data) && std::less()(address, range.end());
}

}  // namespace

void Defragmenter::merge_if_due(DeviceBudget& budget, Mover& mover) {
  const StreamId stream = device_.current_stream();
  one_stream_ = one_stream_ && std::exchange(stream_, stream).value_or(stream) == stream;
  if (!budget.take_cramped() || !one_stream_) return;

  const bool first = segment_.data == nullptr;
  device_.empty_cache();
  // Storages that outlive steps lie scattered over the old segments, and keep them.
  const DeviceMemory scattered = device_.memory();
  if (first && scattered.reserved - scattered.allocated > budget.ceiling() / 32) {
    mover.evict_all();
    device_.empty_cache();
  }
  budget.measure_fully();
  // Small blocks have segments of their own.
  const Bytes spare = budget.most_small() - budget.memory().small_reserved +
                      (budget.ceiling() / 128 << std::min(dissolved_, 7));
  const Bytes size = budget.ceiling() - budget.memory().reserved - spare;
  if (size < budget.ceiling() / 4) return;
  try {
    segment_ = {device_.allocate(size)->data(), size};
  } catch (const NoRoom&) {
    return;
  }
  doubt();
  log_debug("merged the allocator's cache into one segment of ", format_size(size));
  if (first) budget.reset_headroom();
}

void Defragmenter::make_hole(Bytes size) noexcept try {
  if (segment_.data == nullptr || !one_stream_ || size <= 0) return;
  if (std::exchange(known_hole_, known_hole_ - size) >= size) return;

  std::vector<std::pair<Occupant, Storage*>> found;
  for (Storage& storage : residency_.all()) {
    const std::byte* data = block_of(storage).data();
    if (!holds(segment_, data)) continue;
    const bool movable = storage.movable() && storage.state == State::kResident;
    found.push_back({{data - segment_.data, storage.size(), movable}, &storage});
  }
  std::ranges::sort(found, {}, [](const auto& entry) { return entry.first.offset; });
  std::vector<Occupant> occupants(found.size());
  std::ranges::transform(found, occupants.begin(), [](const auto& entry) { return entry.first; });
  known_hole_ = largest_hole(occupants, segment_.size) - size;
  if (known_hole_ >= 0) return;

  // The block before the window may be up to 1 MiB longer than was asked for.
  const Bytes wanted = size + std::min(size / 4, kMiB);
  const std::optional<Window> window = cheapest_window(occupants, segment_.size, wanted);
  if (!window) return;
  std::vector<Storage*> in_the_way;
  for (std::size_t i = window->first; i < window->last; ++i) in_the_way.push_back(found[i].second);
  clear(std::move(in_the_way), segment_.part(window->from, window->to - window->from));
} catch (const std::exception& error) {
  log_debug("could not make a hole: ", error.what());
}

void Defragmenter::clear(std::vector<Storage*> storages, os::Span window) {
  std::ranges::stable_sort(storages, std::greater(), &Storage::size);
  // The allocator picks the place, so what it offers inside the window is held until the end.
  std::vector<std::unique_ptr<Buffer>> plugs;
  for (Storage* storage : storages) {
    std::unique_ptr<Buffer> place = device_.allocate(storage->size());
    while (holds(window, place->data())) {
      plugs.push_back(std::move(place));
      place = device_.allocate(storage->size());
    }
    block_of(*storage).move_to(std::move(place));
    residency_.note_moved(*storage);
  }
}

void Defragmenter::dissolve(Mover& mover) {
  mover.evict_all();
  device_.empty_cache();
  doubt();
  if (segment_.data != nullptr) ++dissolved_;
}

void Defragmenter::restart() {
  segment_ = {};
  stream_.reset();
  one_stream_ = true;
  dissolved_ = 0;
}

}  // namespace ebbtide
