#pragma once

#include "engine/recompute/recipes.h"

namespace ebbtide {

// Keeps versions from being dropped, changed or discarded. Use it under the engine's lock.
class Wanted {
 public:
  Wanted() = default;
  Wanted(const Wanted&) = delete;
  Wanted& operator=(const Wanted&) = delete;
  ~Wanted() { clear(); }

  void add(const std::shared_ptr<Version>& version) { ++versions_.emplace_back(version)->wanted; }
  void clear() {
    for (const auto& version : std::exchange(versions_, {})) --version->wanted;
  }
  Versions versions() const { return versions_; }

 private:
  std::vector<std::shared_ptr<Version>> versions_;
};

}  // namespace ebbtide
