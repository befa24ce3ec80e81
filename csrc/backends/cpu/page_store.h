#pragma once

#include "backends/cpu/pages/page_block.h"
#include "engine/engine.h"

namespace ebbtide {

// The pages of every storage in RAM, and the spill files that hold those which are swapped. It
// outlives sessions and forks. Not thread-safe: the engine's lock covers it.
//
// Lock order: the engine, then the mapped files, then the spill views, a spill file or the arena.
class PageStore {
 public:
  Memory& memory() { return memory_; }
  PageBlock& block_of(const Storage& storage) const { return blocks_.of(storage); }

  // Throws BudgetError, which suggests more than `budget`, if the system refuses.
  std::unique_ptr<PageBlock> allocate(Bytes size, Bytes budget);
  Storage& add(Engine& engine, std::unique_ptr<PageBlock> block, os::Span bytes, State state);
  // As Backend::on_free. Changed pages of a mapped storage go to `file`, if there is one.
  bool remove(const Storage& storage, SpillFile* file);
  void free_orphans();

  // A fork must know every file, and extents keep a file beyond its session.
  void track(const std::shared_ptr<SpillFile>& file);
  // A spill file that belongs to no session, for tensors that are created on disk.
  std::shared_ptr<SpillFile> file_in(const std::string& folder);

  // No transfer may be in flight.
  void before_fork(StorageTable& storages) noexcept;
  void after_fork(StorageTable& storages, bool in_child) noexcept;

 private:
  Memory memory_;
  BlockMap<PageBlock> blocks_;
  // What was stored to a mapped storage that has died, while the rest of its mapping lives.
  std::list<std::pair<os::Span, Extent>> orphans_;
  std::vector<std::weak_ptr<SpillFile>> files_;
  std::vector<std::shared_ptr<SpillFile>> files_in_fork_;
  std::weak_ptr<SpillFile> own_file_;
  std::string own_folder_;
};

}  // namespace ebbtide
