#include "backends/device/device_block.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace ebbtide {
namespace {

constexpr Bytes kAllocatorUnit = 512;

}  // namespace

DeviceBlock::DeviceBlock(Device& device, std::unique_ptr<Buffer> buffer, Bytes length,
                         bool allocated_here)
    : device_(device),
      length_(length),
      buffer_(std::move(buffer)),
      user_(device.current_stream()),
      first_user_(user_) {
  if (allocated_here) home_ = user_;
}

DeviceBlock::~DeviceBlock() {
  free_buffer();
  forget_copy();
}

Bytes DeviceBlock::size() const { return round_up(length_, kAllocatorUnit); }

bool DeviceBlock::has_clean_copy() const {
  return buffer_ && !exposed_ && !copy_.empty() &&
         std::ranges::none_of(copy_, [](const Part& part) { return part.piece->lost(); });
}

void DeviceBlock::drop() {
  free_buffer();
  forget_copy();
}

void DeviceBlock::refill(DeviceBlock& other) {
  buffer_ = std::move(other.buffer_);
  replaced_ = true;
  home_ = other.home_;
  user_ = other.user_;
  note_use();
  arrival_ = std::move(other.arrival_);
  departure_ = std::move(other.departure_);
}

// Only a resident block leaves, and its user already waits for its last load.
void DeviceBlock::precede(StreamId stream) {
  if (stream != user_) device_.record_event(user_)->block(stream);
}

std::vector<DeviceEventPtr> DeviceBlock::last_uses() const {
  std::vector<DeviceEventPtr> events{device_.record_event(user_)};
  if (arrival_) events.push_back(arrival_);
  return events;
}

void DeviceBlock::prepare_read() { hand_to(device_.current_stream()); }

void DeviceBlock::hand_to(StreamId stream) {
  if (arrival_) arrival_->block(stream);
  // FSDP's prefetching stream takes each shard from the optimizer, and must not wait for later
  // layers.
  if (stream != user_) device_.event_after(user_, used_at_)->block(stream);
  arrival_.reset();
  user_ = stream;
  note_use();
}

void DeviceBlock::prepare_write() {
  prepare_read();
  if (departure_) departure_->block(user_);
  departure_.reset();
  seal.reset();
  source = {};
  forget_copy();
}

std::unique_ptr<DeviceBlock> DeviceBlock::clone() {
  auto twin = std::make_unique<DeviceBlock>(device_, device_.allocate(length_), length_, true);
  prepare_read();
  const Device::Copy copy{.to = twin->data(), .from = data(), .size = length_};
  device_.copy_within({&copy, 1}, user_);
  return twin;
}

void DeviceBlock::move_to(std::unique_ptr<Buffer> buffer) {
  prepare_read();
  const Device::Copy copy{.to = buffer->data(), .from = data(), .size = length_};
  device_.copy_within({&copy, 1}, user_);
  free_buffer();
  buffer_ = std::move(buffer);
  replaced_ = true;
  home_ = user_;
}

void DeviceBlock::settle_in(std::unique_ptr<Buffer> buffer) {
  buffer_ = std::move(buffer);
  home_.reset();
  user_ = device_.current_stream();
  note_use();
  forget_copy();
}

std::unique_ptr<Buffer> DeviceBlock::surrender() {
  prepare_write();
  // The program cannot know that another of its streams must wait for a load or a replay.
  if (replaced_) device_.record_event(user_)->synchronize();
  if (home_ != user_) buffer_->share_with(user_);
  if (replaced_ && home_ != first_user_) buffer_->share_with(first_user_);
  return std::move(buffer_);
}

void DeviceBlock::take_buffer() {
  buffer_ = device_.allocate(length_);
  replaced_ = true;
  home_ = user_ = device_.current_stream();
  note_use();
}

void DeviceBlock::free_buffer() noexcept {
  if (!buffer_) return;
  try {
    if (arrival_) arrival_->block(user_);
    if (departure_) departure_->block(user_);
    if (home_ != user_) buffer_->share_with(user_);
  } catch (const std::exception&) {
    std::ignore = buffer_.release();  // a copy may still be using it
  }
  buffer_.reset();
  arrival_.reset();
  departure_.reset();
}

void DeviceBlock::depend_on_copy(bool depends) {
  if (std::exchange(depends_, depends) == depends) return;
  for (const Part& part : copy_) part.piece->depend(depends ? 1 : -1);
}

void DeviceBlock::keep_copy_as_spare() {
  !copy_.empty() && copy_.front().piece->borrowed() ? forget_copy() : depend_on_copy(false);
}

void DeviceBlock::forget_copy() {
  depend_on_copy(false);
  copy_.clear();
}

}  // namespace ebbtide
