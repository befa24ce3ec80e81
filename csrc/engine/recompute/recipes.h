#pragma once

#include <map>
#include <optional>
#include <unordered_set>

#include "engine/recompute/replay.h"

namespace ebbtide {

struct Recipe;
class RecipeBook;

// A storage's bytes between two writes. It outlives them for as long as a recipe reads it.
struct Version {
  Bytes size = 0;
  Storage* holder = nullptr;
  os::Span foreign{};  // where it is, if the engine does not manage it
  std::shared_ptr<Recipe> recipe{};
  std::unordered_set<Recipe*> readers{};
  bool defined = true;      // false while any of it may be uninitialised
  int wanted = 0;           // by the rebuild in progress
  int awaited_by_rows = 0;  // chains that are about to read it
  Hash sample = 0;          // taken when it was dropped from RAM; of a snapshot, its checksum
  bool snapshot = false;    // a copy of bytes that could change unseen, kept while recipes read it
  std::exception_ptr failure{};  // of a rebuild that another thread asked for

  os::Span bytes() const { return holder != nullptr ? holder->bytes : foreign; }
  // What its readers know of a foreign one.
  Replay::Foreign whereabouts() const;
  bool moved() const { return foreign.data != nullptr && whereabouts().bytes.data != foreign.data; }
  bool dropped() const { return holder != nullptr && holder->state == State::kDropped; }
  bool present() const { return bytes().data != nullptr && !dropped(); }
  // Whether a rebuild that has it as a target has work to do.
  bool missing() const { return dropped() || (awaited_by_rows > 0 && !present()); }
  void throw_if_failed() {
    if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
  }
  // Present, and not just as a replay's temporary.
  bool durable() const { return present() && !(recipe && holder != nullptr && holder->retained); }
};

using Versions = std::span<const std::shared_ptr<Version>>;

struct Recipe : std::enable_shared_from_this<Recipe> {
  struct Input {
    std::shared_ptr<Version> version;
    std::optional<Hash> checksum{};  // of a weight whose address a library may have kept
    bool overwritten = false;
  };

  Recipe(RecipeBook& owner, std::unique_ptr<Replay> call, std::vector<Input> reads, Seconds took);
  ~Recipe();

  // Whether it is a chain that has yet to make its result for the first time.
  bool is_deferred() const;

  RecipeBook& book;
  const std::uint64_t serial;
  const std::unique_ptr<Replay> replay;
  Seconds seconds;
  std::vector<Input> inputs;
  std::vector<std::weak_ptr<Version>> results;
};

// The graph of versions and the recipes that made them. It moves no bytes, and keeps one rule:
// every input of a recipe is durable, or has a recipe itself. Not thread-safe.
class RecipeBook {
 public:
  using Recipes = std::vector<std::shared_ptr<Recipe>>;

  static const std::shared_ptr<Version>& version_of(Storage& storage);
  std::shared_ptr<Version> version_of(os::Span foreign);
  std::shared_ptr<Version> find_foreign(const std::byte* data) const;
  // Forgets the recipes that alone keep a foreign storage alive, unless a dropped one needs them.
  void forget_unused_foreign();
  // In a forked child, which has none of the parent's rebuilds.
  void clear_wanted();

  // Whether a recipe may be added. Recipes take memory too, so it first forgets old ones that no
  // dropped storage needs.
  bool make_space(Bytes budget);
  static void attach(Storage& storage, std::shared_ptr<Version> version);
  // Takes the version from its bytes. Unless it has a recipe, or gets other bytes, `abandon` it.
  void detach(Version& version);
  // Forgets the recipes that cannot do without it.
  static void abandon(Version& version);

  // The dropped storages whose rebuilding would read it.
  static std::vector<Storage*> dependents(const Version& version);
  static bool has_dependents(const Version& version);
  // The durable versions that would become its dependents if they were dropped.
  static std::vector<std::shared_ptr<Version>> durable_descendants(const Version& version);
  // The recipes to run, in order, for the targets to be present. Empty if one is missing.
  static Recipes replays_for(Versions targets);
  // What dropping it would add to all rebuilds, as far as a bounded search sees.
  static Seconds drop_cost(const Version& version);

  std::size_t size() const { return all_.size(); }

 private:
  friend struct Recipe;

  static void forget(Recipes recipes);

  std::map<std::uint64_t, Recipe*> all_;
  std::uint64_t last_serial_ = 0;
  std::uint64_t next_trim_ = 0;
  Bytes footprint_ = 0;
  std::map<const std::byte*, std::weak_ptr<Version>> foreign_;
  std::vector<std::shared_ptr<Version>> dying_;
  bool destroying_ = false;
};

}  // namespace ebbtide
