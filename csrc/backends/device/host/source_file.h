#pragma once

#include <condition_variable>
#include <mutex>
#include <set>
#include <thread>

#include "backends/device/host/backing.h"

namespace ebbtide {

class SourceFile;

// The part of a file that some bytes on a device were once copied from.
struct Source {
  std::shared_ptr<SourceFile> file{};  // null if there is none
  Bytes offset = 0;
  Bytes size = 0;

  Source part(Bytes from, Bytes length) const { return {file, offset + from, length}; }
};

// A file that the program has mapped and copied weights from. A piece that still equals its part of
// the file needs no write to disk, and comes back from there.
//
// The file is leased, so a program that wants to overwrite it waits until a thread of this has
// copied those pieces to the spill file. Thread-safe.
class SourceFile {
 public:
  // Empty unless the bytes lie in a mapping of a file that can be leased. It takes milliseconds.
  static Source find(os::Span bytes) noexcept;
  // As `disk_backing`, which takes over if the piece differs from the source.
  static std::unique_ptr<Backing> backing(Source source, std::unique_ptr<Backing> on_disk);

  SourceFile(os::File leased, std::string path);
  SourceFile(const SourceFile&) = delete;
  SourceFile& operator=(const SourceFile&) = delete;
  ~SourceFile();

 private:
  class InSource;

  void watch();

  const os::File file_;
  const std::string path_;
  std::mutex mutex_;  // held while the file is read
  std::condition_variable wake_;
  std::set<InSource*> dependents_;
  Bytes dependent_bytes_ = 0;
  bool leased_ = true;
  bool closing_ = false;
  std::thread watcher_;
};

}  // namespace ebbtide
