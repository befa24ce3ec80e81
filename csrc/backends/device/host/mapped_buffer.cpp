#include "backends/device/host/mapped_buffer.h"

#include "base/errors.h"

namespace ebbtide {

MappedBuffer::MappedBuffer(Device& device, std::shared_ptr<HostStore> store, Bytes size)
    : device_(device),
      user_(device.current_stream()),
      store_(std::move(store)),
      host_(store_->set_aside(size)) {
  if (store_->pool().is_pinned(host_.data)) return;
  store_->put_back(host_);
  throw NoRoom("the system refused to pin it", size);
}

MappedBuffer::~MappedBuffer() {
  try {
    device_.record_event(user_)->synchronize();
  } catch (const std::exception&) {
    return;  // a kernel may still be using it
  }
  store_->put_back(host_);
}

}  // namespace ebbtide
