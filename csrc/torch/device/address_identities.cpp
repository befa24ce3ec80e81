#include "device/address_identities.h"

#include <map>
#include <mutex>
#include <unordered_map>

#include "cpu/storages.h"
#include "device/device_storages.h"

namespace ebbtide {
namespace {

std::uintptr_t present_address(c10::StorageImpl* storage) {
  return reinterpret_cast<std::uintptr_t>(pointer_of(storage).get());
}

class AddressIdentities {
 public:
  std::uintptr_t of(c10::StorageImpl* storage) {
    const std::lock_guard lock(mutex_);
    const Bytes size = bytes_of(*storage).size;
    if (const auto known = entries_.find(storage); known != entries_.end()) {
      if (known->second.size == size) return known->second.identity;
      erase(known);
    }
    if (entries_.size() >= prune_at_) prune();
    std::uintptr_t identity = present_address(storage);
    const Overlap overlap = find_overlap(identity, size);
    if (overlap == Overlap::kMoved) {
      identity = reinterpret_cast<std::uintptr_t>(next_nowhere(size));
    } else if (overlap == Overlap::kAlias || !as_device_operand(storage, false)) {
      return identity;
    }
    entries_.emplace(storage, Entry{weak_storage(storage), identity, size});
    by_identity_[identity] = storage;
    return identity;
  }

  // A storage that stays in place keeps its identity, so that its address goes on equalling itself.
  void clear() {
    const std::lock_guard lock(mutex_);
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      const bool stays =
          !entry->second.reference.expired() && !as_device_operand(entry->first, false);
      entry = stays ? std::next(entry) : erase(entry);
    }
  }

 private:
  struct Entry {
    WeakStorage reference;
    std::uintptr_t identity;
    Bytes size;
  };
  using Entries = std::unordered_map<c10::StorageImpl*, Entry>;

  // With a live storage's identity. That storage is still there, or has moved away.
  enum class Overlap { kNone, kAlias, kMoved };

  Overlap find_overlap(std::uintptr_t start, Bytes size) {
    for (auto next = by_identity_.lower_bound(start + size); next != by_identity_.begin();) {
      const auto other = entries_.find(std::prev(next)->second);
      const Entry& entry = other->second;
      if (entry.identity + entry.size <= start) break;
      if (!entry.reference.expired()) {
        return present_address(other->first) == entry.identity ? Overlap::kAlias : Overlap::kMoved;
      }
      erase(other);
    }
    return Overlap::kNone;
  }

  Entries::iterator erase(Entries::iterator entry) {
    by_identity_.erase(entry->second.identity);
    return entries_.erase(entry);
  }

  void prune() {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry = entry->second.reference.expired() ? erase(entry) : std::next(entry);
    }
    prune_at_ = 2 * entries_.size() + 64;
  }

  std::mutex mutex_;
  Entries entries_;
  std::map<std::uintptr_t, c10::StorageImpl*> by_identity_;  // the ranges do not overlap
  std::size_t prune_at_ = 0;
};

AddressIdentities& address_identities() {
  static auto* const instance = new AddressIdentities;
  return *instance;
}

}  // namespace

std::uintptr_t address_identity(c10::StorageImpl* storage) {
  return address_identities().of(storage);
}

void forget_address_identities() { address_identities().clear(); }

}  // namespace ebbtide
