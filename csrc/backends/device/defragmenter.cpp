#include "backends/device/defragmenter.h"

#include "base/errors.h"
#include "base/log.h"

namespace ebbtide {
namespace {

// The allocator serves blocks up to the first size from segments of the second.
constexpr Bytes kLargestSmall = kMiB;
constexpr Bytes kSmallSegment = 2 * kMiB;
constexpr std::size_t kMostSegments = 16;
constexpr Bytes kLeastSpare = 16 * kMiB;
// This much goes to the host and back in no time.
constexpr Bytes kCheaplyEvicted = 256 * kMiB;

Bytes total(const std::vector<Storage*>& storages) {
  Bytes size = 0;
  for (const Storage* storage : storages) size += storage->size();
  return size;
}

}  // namespace

void Defragmenter::merge_if_due() {
  DeviceBudget& budget = context_.budget();
  const StreamId stream = device_.current_stream();
  one_stream_ = one_stream_ && std::exchange(stream_, stream).value_or(stream) == stream;
  // An allocation that failed in here would be taken for one that a running kernel had swallowed.
  if (context_.running_kernels > 0 || !budget.take_cramped() || !one_stream_) return;

  if (!segments_.empty() && !may_have_lost_segment()) return regain_small_segments();

  // What is on its way would keep its old segment.
  StorageTable& storages = context_.storages();
  storages.finish_if([](const Storage& storage) { return storage.reason == Reason::kHint; });
  storages.interrupt_all();
  anchors_.clear();
  context_.link().narrow();
  device_.empty_cache();
  segments_.remove_if([&](os::Span segment) {
    return std::ranges::none_of(storages.all(), [&](const Storage& storage) {
      return Segments::holds(segment, context_.blocks.of(storage).data());
    });
  });
  try {
    gather();
    reserve_small_segments(merged_ ? 0 : round_down(budget.ceiling() / 256, kSmallSegment));
    if (const Bytes size = unreserved(); size >= budget.ceiling() / (segments_.empty() ? 4 : 16))
      add_segment(size);
  } catch (const NoRoom& error) {
    log_debug("could not merge the allocator's cache: ", error.what());
  }
  doubt();
  released_before_ = device_.memory().ever_released;
  if (!std::exchange(merged_, true)) budget.reset_headroom();
  context_.engine.evictor().resume_plan();
}

// Small blocks have segments of their own. A large block that found no hole would take any room
// that was left for those, so they are made now.
void Defragmenter::reserve_small_segments(Bytes spare) noexcept try {
  constexpr Bytes kAnchor = 3584;  // a size that few other holes have
  const Bytes goal =
      std::max(device_.memory().small_reserved, context_.budget().most_small()) + spare;
  Plugs plugs;
  for (Bytes reserved = device_.memory().small_reserved; reserved < goal;) {
    plugs.push_back(device_.allocate(kLargestSmall));
    const Bytes after = device_.memory().small_reserved;
    if (after == 0) return;  // this allocator has no such segments
    if (std::exchange(reserved, after) == after) continue;
    plugs.push_back(device_.allocate(kLargestSmall - kAnchor));
    anchors_.push_back(device_.allocate(kAnchor));
  }
} catch (const std::exception& error) {
  log_debug("no spare segments for small blocks: ", error.what());
}

// While their storages were away, a large block may have taken the room of such segments. Every
// later step would then fail to load them ahead.
void Defragmenter::regain_small_segments() try {
  if (device_.memory().small_reserved >= context_.budget().most_small()) return;
  take_strays_in();
  reserve_small_segments(0);
} catch (const NoRoom& error) {
  log_debug("large blocks stay beside the segments: ", error.what());
}

// It leaves some for the allocations of other streams, and more after each `dissolve`.
Bytes Defragmenter::unreserved() {
  DeviceBudget& budget = context_.budget();
  budget.measure_fully();
  const Bytes spare =
      std::max(budget.ceiling() / 256, std::min(budget.ceiling() / 128, kLeastSpare))
      << std::min(dissolved_, 8);
  return round_down(std::max<Bytes>(budget.ceiling() - budget.memory().reserved - spare, 0),
                    kSmallSegment);
}

// The allocator first offers the holes in its old segments.
os::Span Defragmenter::add_segment(Bytes size) {
  const Bytes reserved = device_.memory().reserved;
  Plugs plugs;
  do {
    plugs.push_back(device_.allocate(size));
  } while (device_.memory().reserved == reserved);
  const os::Span segment{plugs.back()->data(), size};
  segments_.add(segment);
  log_debug("merged the allocator's cache into a segment of ", format_size(size));
  return segment;
}

std::vector<Storage*> Defragmenter::strays() const {
  std::vector<Storage*> found;
  for (Storage& storage : context_.storages().all()) {
    if (storage.state == State::kResident && storage.movable() && storage.size() > kLargestSmall &&
        !segments_.hold(context_.blocks.of(storage).data())) {
      found.push_back(&storage);
    }
  }
  std::ranges::sort(found, std::less(),
                    [&](const Storage* storage) { return context_.blocks.of(*storage).data(); });
  return found;
}

// Moves storages down into the holes of the old segments, so that the highest of those go.
void Defragmenter::pack_old_segments() {
  std::vector<Storage*> highest_first = strays();
  std::ranges::reverse(highest_first);
  const Bytes reserved = device_.memory().reserved;
  Plugs plugs;
  Bytes too_large = kUnlimited;
  for (Storage* storage : highest_first) {
    DeviceBlock& block = context_.blocks.of(*storage);
    while (storage->size() < too_large) {
      try {
        plugs.push_back(device_.allocate(storage->size()));
      } catch (const NoRoom&) {
        too_large = storage->size();
        break;
      }
      if (device_.memory().reserved > reserved) {
        too_large = storage->size();
        plugs.pop_back();
        device_.empty_cache();
      } else if (std::less()(plugs.back()->data(), block.data())) {
        block.move_to(std::move(plugs.back()));
        context_.storages().note_moved(*storage);
        break;
      }
    }
  }
  plugs.clear();
  device_.empty_cache();
}

// Storages that outlive steps lie scattered over the old segments, and keep them. They leave for
// the host where that is cheap, and otherwise move into a few new segments.
void Defragmenter::gather() {
  const Bytes ceiling = context_.budget().ceiling();
  const auto gaps = [&] {
    const DeviceMemory memory = device_.memory();
    return memory.reserved - memory.allocated;
  };
  const bool first = segments_.empty();
  if (strays_leave_cheaply()) {
    if (first && (gaps() > ceiling / 32 || total(strays()) >= kCheaplyEvicted)) start_over();
    return;
  }
  if (first) make_room_for_segments();
  move_strays_into_segments();
  if (first && gaps() > ceiling / 8) start_over();
}

// Most of them have a copy anyway.
bool Defragmenter::strays_leave_cheaply() const {
  Bytes without_copy = 0;
  for (const Storage* storage : strays())
    without_copy += storage->block->has_clean_copy() ? 0 : storage->size();
  return without_copy < std::max(context_.storages().swapped() / 2, kCheaplyEvicted);
}

// What comes back then lies in one segment, which wastes least.
void Defragmenter::start_over() {
  context_.engine.evictor().evict_all();
  device_.empty_cache();
  segments_ = {};
}

// Only those go to the host that would leave the last segment too small for the largest tensors.
void Defragmenter::make_room_for_segments() {
  const Bytes ceiling = context_.budget().ceiling();
  const Bytes wanted = std::max(2 * largest_block_, ceiling / 8);
  if (unreserved() < ceiling / 4) pack_old_segments();
  for (Bytes part = ceiling / 16; !strays().empty() && part < 2 * ceiling; part *= 2) {
    const Bytes lacking = device_.memory().allocated + wanted - ceiling;
    if (lacking <= 0 && unreserved() >= ceiling / 8) break;
    context_.engine.evictor().shed(std::max(lacking, part));
    device_.empty_cache();
  }
}

// Each new segment frees the room for the next.
void Defragmenter::move_strays_into_segments() {
  const Bytes ceiling = context_.budget().ceiling();
  for (std::vector<Storage*> rest = strays(); !rest.empty(); rest = strays()) {
    const Bytes room = unreserved();
    const Bytes rounds = round_up(total(rest), std::max<Bytes>(room, 1)) / std::max<Bytes>(room, 1);
    std::vector<Storage*> batch;
    Bytes size = 0;
    for (Storage* storage : rest) {
      if (size >= total(rest) / rounds || size + storage->size() > room - kSmallSegment) break;
      batch.push_back(storage);
      size += storage->size();
    }
    // A segment that small would only split the room.
    if (size < ceiling / 32 || segments_.count() >= kMostSegments) break;
    const os::Span segment = add_segment(round_up(size + kLargestSmall, kSmallSegment));
    Plugs plugs;
    for (Storage* storage : batch) {
      move(
          *storage, [&](const std::byte* data) { return Segments::holds(segment, data); }, plugs);
    }
    plugs.clear();
    device_.empty_cache();
  }
}

bool Defragmenter::take_strays_in() {
  doubt();
  const auto is_inside = [&](const std::byte* data) { return segments_.hold(data); };
  bool moved = false;
  Plugs plugs;
  for (Storage* storage : strays()) {
    if (!open_hole(storage->size(), {})) continue;
    move(*storage, is_inside, plugs);
    moved = true;
  }
  return moved;
}

bool Defragmenter::may_have_lost_segment() const {
  const Bytes released = context_.budget().memory().ever_released - released_before_;
  return released < 0 || released >= segments_.smallest();
}

bool Defragmenter::make_hole(Bytes size) noexcept try {
  // An allocation that failed in here would be taken for one that a running kernel had swallowed.
  if (context_.running_kernels > 0) {
    doubt();
    return false;
  }
  if (!has_segment() || size <= 0) return false;
  if (size <= kLargestSmall) return true;
  if (std::exchange(known_hole_, known_hole_ - size) >= size) return true;

  const Survey now = survey({});
  known_hole_ = largest_hole(now.occupants, segments_.range().size) - size;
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
  // The allocator has released its idle segments.
  reserve_small_segments(0);
  return false;
}

bool Defragmenter::lacks_hole(Bytes size) noexcept {
  return !make_hole(size) && has_segment() && context_.running_kernels == 0 && size > 0 &&
         size <= segments_.largest();
}

bool Defragmenter::make_hole_among_arguments(const Operation& operation, Bytes size) {
  if (!has_segment() || operation.in_kernel || operation.replay || size > segments_.largest())
    return false;
  const auto make = [&] {
    const LiftedPins lifted(context_.storages(), operation);
    doubt();
    return make_hole(size);
  };
  if (make()) return true;
  // For one that takes most of the segment, the rest cannot be packed tightly enough.
  if (size < segments_.largest() / 2) return false;
  const Bytes ceiling = context_.budget().ceiling();
  for (Bytes part = ceiling / 64; part < 2 * ceiling; part *= 2) {
    context_.engine.evictor().shed(part);
    if (make()) return true;
  }
  return false;
}

bool Defragmenter::make_room_for_small(Bytes size, int attempts) {
  if (size > kSmallSegment || !has_segment() || may_have_lost_segment()) return false;
  if (take_strays_in()) {
    context_.budget().excuse_failure();
    return true;
  }
  const Bytes before = context_.storages().resident();
  context_.engine.evictor().shed(2 * kSmallSegment << attempts, kLargestSmall);
  return context_.storages().resident() < before;
}

Defragmenter::Survey Defragmenter::survey(os::Span spared) const {
  std::vector<std::pair<Occupant, Storage*>> found;
  const os::Span range = segments_.range();
  for (const Occupant& wall : segments_.walls()) found.emplace_back(wall, nullptr);
  for (const os::Span block : framework_.blocks_left_alone()) {
    if (segments_.hold(block.data) && !Segments::holds(spared, block.data))
      found.push_back({{block.data - range.data, block.size}, nullptr});
  }
  if (spared.size > 0) found.push_back({{spared.data - range.data, spared.size}, nullptr});
  for (Storage& storage : context_.storages().all()) {
    const std::byte* data = context_.blocks.of(storage).data();
    if (!segments_.hold(data) || Segments::holds(spared, data)) continue;
    const bool movable = storage.movable() && storage.state == State::kResident;
    found.push_back({{data - range.data, storage.size(), movable}, &storage});
  }
  std::ranges::sort(
      found, {}, [](const auto& entry) { return std::pair(entry.first.offset, entry.first.size); });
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
  const auto window = cheapest_window(survey.occupants, segments_.range().size, wanted, fit);
  if (!window) return std::nullopt;
  Clearing clearing{segments_.range().part(window->from, window->to - window->from), {}};
  clearing.storages.assign(survey.storages.begin() + window->first,
                           survey.storages.begin() + window->last);
  std::ranges::stable_sort(clearing.storages, std::greater(), &Storage::size);
  return clearing;
}

bool Defragmenter::open_hole(Bytes size, os::Span spared) {
  const Survey now = survey(spared);
  if (largest_hole(now.occupants, segments_.range().size) >= size) return true;
  const std::optional<Clearing> clearing = choose(now, size, Fit::kAtOnce);
  if (clearing) move_out(*clearing, spared);
  return clearing.has_value();
}

void Defragmenter::move_out(const Clearing& clearing, os::Span spared) {
  Plugs plugs;
  for (Storage* storage : clearing.storages) {
    const auto is_clear = [&](const std::byte* data) {
      return !Segments::holds(clearing.window, data) && !Segments::holds(spared, data) &&
             !Segments::holds(clearing.window, data + storage->size() - 1);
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
  anchors_.clear();
  context_.engine.evictor().evict_all();
  context_.link().narrow();
  device_.empty_cache();
  doubt();
  if (!segments_.empty()) ++dissolved_;
}

void Defragmenter::restart() {
  anchors_.clear();
  segments_ = {};
  merged_ = false;
  largest_block_ = 0;
  stream_.reset();
  one_stream_ = true;
  dissolved_ = 0;
}

}  // namespace ebbtide
