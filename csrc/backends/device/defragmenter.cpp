#include "backends/device/defragmenter.h"

#include "base/errors.h"
#include "base/log.h"

namespace ebbtide {
namespace {

// The allocator serves blocks up to the first size from segments of the second.
constexpr Bytes kLargestSmall = kMiB;
constexpr Bytes kSmallSegment = 2 * kMiB;

bool holds(os::Span range, const std::byte* address) {
  return !std::less()(address, range.data) && std::less()(address, range.end());
}

}  // namespace

void Defragmenter::merge_if_due() {
  DeviceBudget& budget = context_.budget();
  const StreamId stream = device_.current_stream();
  one_stream_ = one_stream_ && std::exchange(stream_, stream).value_or(stream) == stream;
  if (!budget.take_cramped() || !one_stream_) return;

  const bool first = segment_.data == nullptr;
  if (!first && !may_have_lost_segment()) return;
  context_.link().narrow();
  device_.empty_cache();
  // Storages that outlive steps lie scattered over the old segments, and keep them.
  const DeviceMemory scattered = device_.memory();
  if (first && scattered.reserved - scattered.allocated > budget.ceiling() / 32) {
    context_.engine.evictor().evict_all();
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
  released_before_ = budget.memory().ever_released;
  log_debug("merged the allocator's cache into one segment of ", format_size(size));
  if (first) budget.reset_headroom();
}

bool Defragmenter::may_have_lost_segment() const {
  const Bytes released = context_.budget().memory().ever_released - released_before_;
  return released < 0 || released >= segment_.size;
}

bool Defragmenter::make_hole(Bytes size) noexcept try {
  // An allocation that failed in here would be taken for one that a running kernel had swallowed.
  if (context_.running_kernels > 0) {
    doubt();
    return false;
  }
  if (!has_segment() || size <= 0) return false;
  if (std::exchange(known_hole_, known_hole_ - size) >= size) return true;

  const Survey now = survey({});
  known_hole_ = largest_hole(now.occupants, segment_.size) - size;
  if (known_hole_ >= 0) return true;
  if (const auto at_once = choose(now, size, Fit::kAtOnce)) {
    move_out(*at_once, {});
    return true;
  }

  // The holes are too small for what is in the way, so each such block first gets its own.
  const std::optional<Clearing> clearing = choose(now, size, Fit::kInSum);
  if (!clearing) return false;
  for (Storage* storage : clearing->storages) {
    if (!open_hole(storage->size(), clearing->window)) return false;
    move_out({clearing->window, {storage}}, {});
  }
  return true;
} catch (const std::exception& error) {
  log_debug("could not make a hole: ", error.what());
  return false;
}

bool Defragmenter::make_hole_among_arguments(const Operation& operation, Bytes size) {
  if (!has_segment() || operation.in_kernel || operation.replay || size > segment_.size)
    return false;
  const auto make = [&] {
    const LiftedPins lifted(context_.storages(), operation);
    doubt();
    return make_hole(size);
  };
  if (make()) return true;
  // For one that takes most of the segment, the rest cannot be packed tightly enough.
  if (size < segment_.size / 2) return false;
  for (Bytes part = segment_.size / 64; part < 2 * segment_.size; part *= 2) {
    context_.engine.evictor().shed(part);
    if (make()) return true;
  }
  return false;
}

bool Defragmenter::make_room_for_small(Bytes size) {
  if (size > kSmallSegment || !has_segment() || may_have_lost_segment()) return false;
  doubt();
  const auto is_inside = [&](const std::byte* data) { return holds(segment_, data); };
  bool moved = false;
  Plugs plugs;
  for (Storage& storage : context_.storages().all()) {
    if (storage.state != State::kResident || !storage.movable() ||
        storage.size() <= kLargestSmall || is_inside(context_.blocks.of(storage).data()) ||
        !open_hole(storage.size(), {})) {
      continue;
    }
    move(storage, is_inside, plugs);
    moved = true;
  }
  return moved;
}

Defragmenter::Survey Defragmenter::survey(os::Span spared) const {
  std::vector<std::pair<Occupant, Storage*>> found;
  if (spared.size > 0) found.push_back({{spared.data - segment_.data, spared.size}, nullptr});
  for (Storage& storage : context_.storages().all()) {
    const std::byte* data = context_.blocks.of(storage).data();
    if (!holds(segment_, data) || holds(spared, data)) continue;
    const bool movable = storage.movable() && storage.state == State::kResident;
    found.push_back({{data - segment_.data, storage.size(), movable}, &storage});
  }
  std::ranges::sort(found, {}, [](const auto& entry) { return entry.first.offset; });
  Survey survey;
  for (const auto& [occupant, storage] : found) {
    survey.occupants.push_back(occupant);
    survey.storages.push_back(storage);
  }
  return survey;
}

std::optional<Defragmenter::Clearing> Defragmenter::choose(const Survey& survey, Bytes size,
                                                           Fit fit) const {
  // The block before the window may be up to 1 MiB longer than was asked for.
  const Bytes wanted = size + std::min(size / 4, kMiB);
  const auto window = cheapest_window(survey.occupants, segment_.size, wanted, fit);
  if (!window) return std::nullopt;
  Clearing clearing{segment_.part(window->from, window->to - window->from), {}};
  clearing.storages.assign(survey.storages.begin() + window->first,
                           survey.storages.begin() + window->last);
  std::ranges::stable_sort(clearing.storages, std::greater(), &Storage::size);
  return clearing;
}

bool Defragmenter::open_hole(Bytes size, os::Span spared) {
  const Survey now = survey(spared);
  if (largest_hole(now.occupants, segment_.size) >= size) return true;
  const std::optional<Clearing> clearing = choose(now, size, Fit::kAtOnce);
  if (clearing) move_out(*clearing, spared);
  return clearing.has_value();
}

void Defragmenter::move_out(const Clearing& clearing, os::Span spared) {
  Plugs plugs;
  for (Storage* storage : clearing.storages) {
    const auto is_clear = [&](const std::byte* data) {
      return !holds(clearing.window, data) && !holds(spared, data) &&
             !holds(clearing.window, data + storage->size() - 1);
    };
    move(*storage, is_clear, plugs);
  }
}

void Defragmenter::move(Storage& storage,
                        const std::function<bool(const std::byte*)>& is_good_place, Plugs& plugs) {
  std::unique_ptr<Buffer> place = device_.allocate(storage.size());
  while (!is_good_place(place->data())) {
    plugs.push_back(std::move(place));
    place = device_.allocate(storage.size());
  }
  context_.blocks.of(storage).move_to(std::move(place));
  context_.storages().note_moved(storage);
}

void Defragmenter::dissolve() {
  context_.engine.evictor().evict_all();
  context_.link().narrow();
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
