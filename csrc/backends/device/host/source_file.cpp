#include "backends/device/host/source_file.h"

#include <cstring>
#include <map>

#include "base/errors.h"
#include "base/log.h"
#include "os/checksum.h"
#include "os/helper_thread.h"
#include "os/mappings.h"

namespace ebbtide {
namespace {

constexpr std::size_t kMostFiles = 64;
constexpr std::chrono::milliseconds kWatchPeriod{50};
// The kernel waits 45 s for a lease. So it bounds what depends on one file, and keeps in RAM what
// it has not written in time.
constexpr Bytes kMostDependent = 4 * kGiB;
constexpr Seconds kTimeForWrites = 12;

}  // namespace

class SourceFile::InSource final : public Backing {
 public:
  InSource(Source source, std::unique_ptr<Backing> on_disk)
      : source_(std::move(source)), owner_(*source_.file), on_disk_(std::move(on_disk)) {}
  InSource(const InSource&) = delete;
  InSource& operator=(const InSource&) = delete;
  ~InSource() override {
    const std::lock_guard lock(owner_.mutex_);
    if (owner_.dependents_.erase(this) > 0) owner_.dependent_bytes_ -= source_.size;
  }

  Bytes write(os::Span from) override {
    const std::lock_guard lock(owner_.mutex_);
    if (!owner_.leased_ || owner_.dependent_bytes_ + source_.size > kMostDependent ||
        !equals_source(from.part(0, source_.size)))
      return on_disk_->write(from);
    checksum_ = checksum(from.part(0, source_.size));
    owner_.dependents_.insert(this);
    owner_.dependent_bytes_ += source_.size;
    return 0;
  }

  void read(os::Span to) override {
    const std::lock_guard lock(owner_.mutex_);
    if (owner_.dependents_.contains(this)) return read_source(to);
    if (in_ram_.size() == 0) return on_disk_->read(to);
    std::memcpy(to.data, in_ram_.span().data, source_.size);
  }

  // With the lock held. Keeping the bytes comes before the host's budget.
  void leave_source(bool may_write) {
    Frames bytes = Frames::fresh(round_up(source_.size, os::page_size()));
    read_source(bytes.span());
    try {
      if (may_write) return void(on_disk_->write(bytes.span()));
    } catch (const SpillError& error) {
      log_debug("a weight stays in RAM: ", error.what());
    }
    in_ram_ = std::move(bytes);
  }

 private:
  bool equals_source(os::Span bytes) const try {
    std::vector<std::byte> buffer(std::min(bytes.size, kMiB));
    for (Bytes done = 0; done < bytes.size; done += kMiB) {
      const os::Span part{buffer.data(), std::min(bytes.size - done, kMiB)};
      owner_.file_.read(part, source_.offset + done);
      if (std::memcmp(part.data, bytes.data + done, part.size) != 0) return false;
    }
    return true;
  } catch (const std::system_error&) {
    return false;
  }

  // A lease does not hold against another machine, or while this process is stopped.
  void read_source(os::Span to) const {
    int code = EIO;
    try {
      owner_.file_.read(to.part(0, source_.size), source_.offset);
      if (checksum(to.part(0, source_.size)) == checksum_) return;
    } catch (const std::system_error& error) {
      code = error.code().value();
    }
    throw SpillError("ebbtide: a weight could not be read back from " + owner_.path_ +
                         ", which has changed or failed since the model was loaded from it. "
                         "Restore that file, or resume from a checkpoint.",
                     code);
  }

  const Source source_;
  SourceFile& owner_;
  const std::unique_ptr<Backing> on_disk_;
  std::uint64_t checksum_ = 0;
  Frames in_ram_;
};

Source SourceFile::find(os::Span bytes) noexcept try {
  static auto* const mutex = new std::mutex;
  static auto* const open =
      new std::map<std::pair<std::string, std::uint64_t>, std::weak_ptr<SourceFile>>;
  for (const os::FileMapping& mapping : os::file_mappings()) {
    if (bytes.data < mapping.span.data || bytes.end() > mapping.span.end()) continue;
    const std::lock_guard lock(*mutex);
    std::erase_if(*open, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<SourceFile>& known = (*open)[{mapping.path, mapping.inode}];
    std::shared_ptr<SourceFile> file = known.lock();
    if (!file) {
      // A driver's memory is mapped from a device, which must not be opened.
      if (mapping.path.starts_with("/dev/") || open->size() > kMostFiles) return {};
      os::File opened = os::File::open_for_reading(mapping.path);
      if (!opened.try_lease()) return {};
      known = file = std::make_shared<SourceFile>(std::move(opened), mapping.path);
    }
    return {file, mapping.offset + (bytes.data - mapping.span.data), bytes.size};
  }
  return {};
} catch (const std::exception& error) {
  log_debug("a weight's own file is not used: ", error.what());
  return {};
}

std::unique_ptr<Backing> SourceFile::backing(Source source, std::unique_ptr<Backing> on_disk) {
  if (!source.file) return on_disk;
  return std::make_unique<InSource>(std::move(source), std::move(on_disk));
}

SourceFile::SourceFile(os::File leased, std::string path)
    : file_(std::move(leased)), path_(std::move(path)), watcher_([this] { watch(); }) {}

SourceFile::~SourceFile() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_all();
  watcher_.join();
  file_.release_lease();  // a forked child may still have the descriptor
}

void SourceFile::watch() {
  become_helper_thread("ebbtide-lease");
  std::unique_lock lock(mutex_);
  while (file_.is_lease_undisturbed()) {
    if (wake_.wait_for(lock, kWatchPeriod, [&] { return closing_; })) return;
  }
  leased_ = false;
  const Seconds deadline = now() + kTimeForWrites;
  std::erase_if(dependents_, [&](InSource* dependent) {
    try {
      dependent->leave_source(now() < deadline);
      return true;
    } catch (const std::exception& error) {
      log_debug("could not save a weight from ", path_, ": ", error.what());
      return false;  // its next read finds out whether it is still there
    }
  });
  file_.release_lease();
}

}  // namespace ebbtide
