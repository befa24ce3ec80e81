#pragma once

#include "memory/page_block.h"
#include "transfer/link.h"

namespace ebbtide {

// RAM to a spill file and back.
class DiskLink final : public Link {
 public:
  explicit DiskLink(std::shared_ptr<SpillFile> file) : file_(std::move(file)) {}

  EventPtr swap_out(Block& block) override;
  EventPtr swap_in(Block& block, Stream::Urgency urgency) override;
  Traffic outbound() const override;
  Traffic inbound() const override;

 private:
  // `move` returns the bytes that it carried.
  template <typename Move>
  void measure(Traffic& traffic, Move move);

  std::shared_ptr<SpillFile> file_;
  mutable std::mutex mutex_;
  Traffic outbound_;
  Traffic inbound_;
  // Last, so that their work ends before the rest dies.
  Stream out_{"ebbtide-out"};
  Stream in_{"ebbtide-in"};
};

struct DiskSpeed {
  double write = 0;  // bytes a second
  double read = 0;
  bool direct = false;
};

// Swaps about `size` bytes out and in, as a session would.
DiskSpeed probe_disk(const std::string& folder, Bytes size);

}  // namespace ebbtide
