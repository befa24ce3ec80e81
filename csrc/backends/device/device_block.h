#pragma once

#include <optional>
#include <vector>

#include "backends/device/host/host_store.h"
#include "engine/storage.h"

namespace ebbtide {

struct Digest;

// One storage's bytes on an accelerator. They get a new address at each load, so the block's own
// address serves as the storage's name.
//
// It orders all work on its bytes, whatever streams the program uses: each use follows the one
// before it, and the buffer is freed behind the last.
class DeviceBlock final : public Block {
 public:
  // Over bytes that the current stream may use. `allocated_here` promises that they are its own.
  DeviceBlock(Device& device, std::unique_ptr<Buffer> buffer, Bytes length, bool allocated_here);
  // Swapped out, with no contents yet.
  DeviceBlock(Device& device, Bytes length) : device_(device), length_(length) {}
  ~DeviceBlock();

  os::Span name() { return {reinterpret_cast<std::byte*>(this), length_}; }
  static DeviceBlock& named(std::byte* name) { return *reinterpret_cast<DeviceBlock*>(name); }
  // Null while it has no buffer.
  std::byte* data() const { return buffer_ ? buffer_->data() : nullptr; }

  Bytes size() const;
  bool has_clean_copy() const override;
  // Of a resident block: frees the bytes.
  void drop();
  // Of a dropped block: takes the buffer of a resident one of its size, which must then die.
  void refill(DeviceBlock& other);
  // One of these comes before each operator's use.
  void prepare_read();
  void prepare_write();
  // After a use that nothing else follows up.
  void note_use() { used_at_ = device_.stamp(); }
  void expose() noexcept override { exposed_ = true; }
  bool exposed() const override { return exposed_; }

  // Of a resident block. Throws NoRoom.
  std::unique_ptr<DeviceBlock> clone();
  // Of a resident block. The buffer must be fresh from the current stream.
  void move_to(std::unique_ptr<Buffer> buffer);
  // Of a swapped block: takes memory that is not the allocator's, and that the current stream has
  // filled.
  void settle_in(std::unique_ptr<Buffer> buffer);
  bool has_copy() const { return !copy_.empty(); }
  // Of a resident block, which must then die: its bytes, ready for any stream. It may wait for
  // them.
  std::unique_ptr<Buffer> surrender();

  // Of a resident block: its next eviction makes a new copy.
  void forget_copy();

  std::shared_ptr<Digest> seal;  // see WriteDetector; `prepare_write` breaks it

  Source source;               // `prepare_write` forgets it
  bool read_on_trust = false;  // by an operator that is not built in; see ReadChecker

 private:
  friend class DeviceLink;
  friend class ReplayChecker;

  struct Part {
    std::shared_ptr<Piece> piece;
    Bytes offset = 0;  // in the piece
    Bytes size = 0;
  };

  // Orders the stream's later work behind all that wrote or used the bytes.
  void precede(StreamId stream);
  // The ends of that work, for a stream that is to wait for them later.
  std::vector<DeviceEventPtr> last_uses() const;
  void hand_to(StreamId stream);
  void take_buffer();
  void free_buffer() noexcept;
  // While it does, the store keeps the copy.
  void depend_on_copy(bool depends);
  // Of a block that is resident again. The program's pool holds no spare copies.
  void keep_copy_as_spare();

  Device& device_;
  const Bytes length_;
  std::unique_ptr<Buffer> buffer_;
  std::optional<StreamId> home_;  // where the buffer was allocated, if that is known
  StreamId user_{};               // the last stream that computed with it
  std::uint64_t used_at_ = device_.stamp();
  StreamId first_user_{};     // which the program takes to be its home
  DeviceEventPtr arrival_;    // of a load that `user_` does not wait for yet
  DeviceEventPtr departure_;  // likewise, of a copy to the host
  std::vector<Part> copy_;
  std::shared_ptr<Digest> digest_;  // from its last drop
  bool replaced_ = false;           // it no longer has its first buffer
  bool depends_ = false;
  bool exposed_ = false;
};

}  // namespace ebbtide
