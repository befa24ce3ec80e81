// What the framework hands over so that an operator's results can be dropped.
#pragma once

#include <functional>
#include <span>

#include "engine/operation.h"
#include "engine/rows/row_chain.h"

namespace ebbtide {

// Kernels pick their code by an address modulo this, so a copy of an input keeps the original's.
inline constexpr Bytes kKernelAlignment = 64;

// One call of an operator, with a copy of every argument but the large storages.
class Replay {
 public:
  using Results = std::function<void(std::span<const os::Span>)>;

  // Called under the engine's lock.
  virtual ~Replay() = default;

  virtual const OperatorInfo& info() const = 0;
  virtual Bytes footprint() const = 0;
  // Whether `run` would have to put back, for a moment, a setting that all threads share.
  virtual bool needs_other_settings() const { return false; }
  // Copies of small arguments on a device are made only for a recipe that is kept, before the
  // operator's hook returns. False if there is no room for them.
  virtual bool owes_copies() const { return false; }
  virtual bool make_copies() { return true; }
  struct Foreign {
    os::Span bytes;              // now: its storage may have been given other memory
    std::size_t references = 0;  // one for each replay, and the program's
  };
  virtual Foreign foreign_input(std::size_t input) const = 0;
  // Null unless it runs in blocks.
  virtual const RowChain* rows() const { return nullptr; }
  // Called without the lock. Runs the operator on `inputs`, allocating for `operation`, and shows
  // its large results to `results` before it frees them. A chain finds its leaves through the
  // LeafLoader, and `inputs` has only the one that it is to overwrite, if any.
  virtual void run(std::span<const os::Span> inputs, Operation& operation,
                   const Results& results) const = 0;
};

struct Recording {
  struct Input {
    os::Span bytes;
    Bytes viewed = 0;         // by the tensors that were passed
    bool foreign = false;     // the engine does not manage it, and the replay keeps it alive
    bool activation = false;  // this call makes it part of an autograd graph
    bool overwritten = false;
    bool weight = false;  // a parameter whose address the program is not known to hold
  };
  // How much of its result the operator defines.
  enum class Defines { kNothing, kWhatWasDefined, kAll };

  std::unique_ptr<Replay> replay;
  std::vector<Input> inputs{};
  // New storages, or the arguments that it has filled. The overwritten input comes last.
  std::vector<os::Span> results{};
  std::size_t outputs = 0;  // how many are such arguments
  Defines defines = Defines::kAll;
  Hash signature = 0;     // see Prover; 0 if its results have no bits to compare
  bool in_graph = false;  // whether the results are activations
};

}  // namespace ebbtide
