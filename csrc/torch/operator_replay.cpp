#include "operator_replay.h"

#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "call.h"
#include "storages.h"

namespace ebbtide {
namespace {

constexpr Bytes kGeneratorSize = 5 * kKiB;

// A list with no lock, which a fork could leave held.
struct Leftover {
  c10::Storage storage;
  Leftover* next;
};
std::atomic<Leftover*> leftovers{nullptr};

}  // namespace

void free_foreign_inputs() {
  if (leftovers.load(std::memory_order_relaxed) == nullptr) return;
  for (Leftover* first = leftovers.exchange(nullptr); first != nullptr;) {
    delete std::exchange(first, first->next);
  }
}

OperatorReplay::OperatorReplay(const OperatorTraits& traits, const Repeatable& how,
                               Arguments arguments)
    : traits_(traits),
      how_(how),
      arguments_(std::move(arguments)),
      footprint_(static_cast<Bytes>(sizeof(*this) +
                                    arguments_.others.capacity() * sizeof(c10::IValue) +
                                    arguments_.tensors.capacity() * sizeof(TensorArgument))) {
  if (arguments_.generator) footprint_ += kGeneratorSize;
  for (const TensorArgument& tensor : arguments_.tensors) {
    if (const auto* copy = std::get_if<Snapshot>(&tensor.source)) footprint_ += copy->bytes().size;
  }
}

OperatorReplay::~OperatorReplay() {
  for (c10::Storage& storage : arguments_.foreign) {
    if (!storage) continue;
    auto* leftover = new (std::nothrow) Leftover{std::move(storage), leftovers.load()};
    if (leftover == nullptr) return;
    while (!leftovers.compare_exchange_weak(leftover->next, leftover)) {
    }
  }
}

Replay::Foreign OperatorReplay::foreign_input(std::size_t input) const {
  const c10::Storage& storage = arguments_.foreign[input];
  return {bytes_of(*storage.unsafeGetStorageImpl()), storage.use_count()};
}

c10::Stack OperatorReplay::make_stack(std::span<const os::Span> inputs,
                                      std::vector<Snapshot>& copies) const {
  std::vector<c10::Storage> storages;
  for (const os::Span bytes : inputs) storages.push_back(borrow(bytes));
  c10::Stack stack = arguments_.others;
  for (c10::IValue& value : stack) {
    if (value.isList()) value = value.toList().copy();
  }
  for (const auto& [argument, item, layout, source] : arguments_.tensors) {
    const auto* input = std::get_if<std::size_t>(&source);
    os::Span small;
    // The kernel may change it, as batch norm does its statistics.
    if (const auto* copy = std::get_if<Snapshot>(&source)) {
      small = copies.emplace_back(copy->bytes()).bytes();
    }
    c10::IValue tensor = layout.over(input != nullptr ? storages[*input] : borrow(small));
    if (item < 0) {
      stack[argument] = std::move(tensor);
    } else {
      stack[argument].toList().set(item, std::move(tensor));
    }
  }
  if (arguments_.generator) {
    if (how_.inserts_generator) stack.emplace(stack.begin() + how_.generator);
    stack[how_.generator] = arguments_.generator->clone();
  }
  return stack;
}

void OperatorReplay::run(std::span<const os::Span> inputs, Operation& operation,
                         const Results& results) const {
  Call call(operation);
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(current_call, &call), before = KernelSettings()] {
        current_call = outer;
        before.apply();
      });
  const c10::InferenceMode ordinary_tensors(false);
  settings_.apply();
  // Straight to the kernel, past autograd, autocast, and any mode or transform in force now.
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = c10::default_included_set;
  keys.excluded_ = c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  const c10::impl::ForceDispatchKeyGuard direct(keys);

  std::vector<Snapshot> copies;
  c10::Stack stack = make_stack(inputs, copies);
  try {
    how_.op.callBoxed(stack);
  } catch (...) {
    call.remember_failure();
  }
  call.rethrow_failure();
  std::vector<os::Span> made;
  for (const c10::IValue& value : stack) {
    if (!value.isTensor() || !value.toTensor().has_storage()) continue;
    const os::Span bytes = bytes_of(*value.toTensor().storage().unsafeGetStorageImpl());
    if (bytes.size >= Runtime::kSmallest) made.push_back(bytes);
  }
  results(made);
}

}  // namespace ebbtide
