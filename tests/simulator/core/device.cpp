#include "simulator/core/device.h"

#include <utility>

namespace ebbtide::sim {

void Device::configure(const Config& config) {
  const std::lock_guard lock(mutex_);
  driver_.synchronize(driver_.record_all());
  allocator_.empty_cache();
  pinned_.empty_cache();
  driver_.configure(config);
  allocator_.set_fraction(1);
  allocator_.fail_allocation(0, 0);
  allocator_.reset_peak_stats();
  allocator_.reset_accumulated_stats();
}

Config Device::config() const {
  const std::lock_guard lock(mutex_);
  return driver_.config();
}

StreamId Device::create_stream() {
  const std::lock_guard lock(mutex_);
  return driver_.create_stream();
}

Event Device::record(StreamId stream) {
  const std::lock_guard lock(mutex_);
  return driver_.record(stream);
}

void Device::wait(StreamId stream, const Event& event) {
  const std::lock_guard lock(mutex_);
  driver_.wait(stream, event);
}

bool Device::query(const Event& event) {
  const std::lock_guard lock(mutex_);
  driver_.advance(driver_.config().speeds.query_cost);
  return driver_.query(event);
}

void Device::synchronize(const Event& event) {
  const std::lock_guard lock(mutex_);
  driver_.synchronize(event);
}

void Device::synchronize() {
  const std::lock_guard lock(mutex_);
  driver_.synchronize(driver_.record_all());
}

void Device::launch(StreamId stream, Kernel kernel) {
  const std::lock_guard lock(mutex_);
  driver_.launch(stream, std::move(kernel));
}

void Device::copy(StreamId stream, Direction direction, void* to, const void* from, size_t size,
                  Blocking blocking) {
  const std::lock_guard lock(mutex_);
  driver_.copy(stream, direction, to, from, size, blocking);
}

void Device::catch_up(StreamId stream) {
  const std::lock_guard lock(mutex_);
  driver_.catch_up(stream);
}

void Device::host_access(Span span, Access access) {
  const std::lock_guard lock(mutex_);
  driver_.host_access(span, access);
}

void* Device::allocate(size_t size, StreamId stream) {
  const std::lock_guard lock(mutex_);
  return allocator_.allocate(size, stream);
}

void Device::free(void* data) {
  const std::lock_guard lock(mutex_);
  allocator_.free(data);
}

void Device::record_stream(const void* data, StreamId stream) {
  const std::lock_guard lock(mutex_);
  allocator_.record_stream(data, stream);
}

void Device::empty_cache() {
  const std::lock_guard lock(mutex_);
  allocator_.empty_cache();
}

void Device::set_memory_fraction(double fraction) {
  const std::lock_guard lock(mutex_);
  allocator_.set_fraction(fraction);
}

double Device::memory_fraction() const {
  const std::lock_guard lock(mutex_);
  return allocator_.fraction();
}

MemoryInfo Device::memory_info() const {
  const std::lock_guard lock(mutex_);
  return driver_.memory_info();
}

MemoryStats Device::memory_stats() const {
  const std::lock_guard lock(mutex_);
  return allocator_.stats();
}

void Device::reset_peak_stats() {
  const std::lock_guard lock(mutex_);
  allocator_.reset_peak_stats();
}

void Device::reset_accumulated_stats() {
  const std::lock_guard lock(mutex_);
  allocator_.reset_accumulated_stats();
}

void* Device::allocate_pinned(size_t size) {
  const std::lock_guard lock(mutex_);
  return pinned_.allocate(size);
}

void Device::free_pinned(void* data) {
  const std::lock_guard lock(mutex_);
  pinned_.free(data);
}

bool Device::record_pinned(const void* data, StreamId stream) {
  const std::lock_guard lock(mutex_);
  return pinned_.record_stream(data, stream);
}

void Device::empty_pinned_cache() {
  const std::lock_guard lock(mutex_);
  pinned_.empty_cache();
}

Space Device::space_of(Span span) const {
  const std::lock_guard lock(mutex_);
  return driver_.space_of(span);
}

bool Device::is_allocated(Span span) {
  const std::lock_guard lock(mutex_);
  return driver_.checker().is_live(span);
}

size_t Device::take_memory(size_t bytes) {
  const std::lock_guard lock(mutex_);
  return driver_.take_memory(bytes);
}

void Device::give_back_memory() {
  const std::lock_guard lock(mutex_);
  driver_.give_back_memory();
}

void Device::fail_allocation(uint64_t nth, uint64_t count) {
  const std::lock_guard lock(mutex_);
  allocator_.fail_allocation(nth, count);
}

void Device::fail_pinning_after(size_t bytes) {
  const std::lock_guard lock(mutex_);
  driver_.fail_pinning_after(bytes);
}

double Device::now() const {
  const std::lock_guard lock(mutex_);
  return driver_.now();
}

void Device::advance(double seconds) {
  const std::lock_guard lock(mutex_);
  driver_.advance(seconds);
}

Counters Device::counters() const {
  const std::lock_guard lock(mutex_);
  return driver_.counters();
}

std::vector<std::string> Device::races() {
  const std::lock_guard lock(mutex_);
  return driver_.checker().take_reports();
}

}  // namespace ebbtide::sim
