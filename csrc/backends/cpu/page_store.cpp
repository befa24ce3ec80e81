#include "backends/cpu/page_store.h"

#include "base/errors.h"

namespace ebbtide {

std::unique_ptr<PageBlock> PageStore::allocate(Bytes size, Bytes budget) {
  for (bool retry = true;; retry = false) {
    try {
      return PageBlock::allocate(memory_, size);
    } catch (const std::system_error& cause) {
      if (!retry) {
        throw BudgetError("ebbtide: the system refused " + format_size(size) + " of RAM (" +
                              cause.what() +
                              "). Raise `ulimit -d`, `ulimit -v` or vm.max_map_count, or run this "
                              "code inside a session with a budget that fits them.",
                          budget + size);
      }
      memory_.arena.release_idle();
    }
  }
}

Storage& PageStore::add(Engine& engine, std::unique_ptr<PageBlock> block, os::Span bytes,
                        State state) {
  PageBlock& owned = blocks_.add(std::move(block));
  return engine.add(owned, owned.size(), bytes, state);
}

bool PageStore::remove(const Storage& storage, SpillFile* file) {
  PageBlock& block = block_of(storage);
  const bool foreign = block.mapped() || (block.adopted() && block.restore_foreign());
  if (block.mapped()) {
    if (auto extent = block.leave_mapping(file)) {
      orphans_.emplace_back(block.span(), std::move(*extent));
    }
  }
  blocks_.remove(storage);
  return foreign;
}

void PageStore::free_orphans() {
  orphans_.remove_if([](const auto& orphan) { return !os::is_mapped(orphan.first); });
}

void PageStore::track(const std::shared_ptr<SpillFile>& file) {
  std::erase_if(files_, [](const auto& other) { return other.expired(); });
  files_.push_back(file);
}

std::shared_ptr<SpillFile> PageStore::file_in(const std::string& folder) {
  std::shared_ptr<SpillFile> file = own_file_.lock();
  if (file && own_folder_ == folder && !file->inherited()) return file;
  // No session shrinks this file, and any other tensor or a helper thread may keep it open.
  own_file_ = file =
      std::make_shared<SpillFile>(folder, DiskCaps{}, SpillFile::FreedSpace::kReturned);
  own_folder_ = folder;
  track(file);
  return file;
}

void PageStore::before_fork(StorageTable& storages) noexcept {
  for (const Storage& storage : storages.all()) {
    block_of(storage).prepare_fork(storage.has_external_view());
  }
  // Recycling a page that the child shares would split and copy it.
  memory_.arena.release_idle();
  memory_.files.mutex_for_fork().lock();
  memory_.views.mutex_for_fork().lock();
  for (const auto& weak : files_) {
    if (auto file = weak.lock()) files_in_fork_.emplace_back(std::move(file))->before_fork();
  }
}

void PageStore::after_fork(StorageTable& storages, bool in_child) noexcept {
  for (const auto& file : files_in_fork_) file->after_fork(in_child);
  files_in_fork_.clear();
  memory_.views.mutex_for_fork().unlock();
  memory_.files.mutex_for_fork().unlock();
  if (!in_child) return;
  memory_.arena.set_cap(0);
  // The copies on disk are the parent's, which may reuse the space of those that are not mapped.
  for (const Storage& storage : storages.all()) {
    if (storage.state == State::kResident) block_of(storage).prepare_write();
  }
}

}  // namespace ebbtide
