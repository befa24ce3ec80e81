#include "python/origins.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>
#include <pybind11/pybind11.h>

#include <map>
#include <unordered_map>

#include "base/log.h"

namespace ebbtide {
namespace {

namespace py = pybind11;

constexpr std::size_t kMostSites = 200'000;  // and modules, and pieces of code
constexpr int kDeepestModule = 100;

// Another thread may hold the GIL for milliseconds. Such waits may take this share of the time.
constexpr Seconds kLongWait = 0.5e-3;
constexpr double kShareForWaits = 0.01;
constexpr Seconds kMostCredit = 0.1;

py::object stolen_or_throw(void* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object));
}

PyFrameObject* as_frame(py::handle frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

// Names modules as `named_modules` does, after the class of the outermost. It keeps none alive.
class ModuleNames {
 public:
  // NOLINTNEXTLINE(bugprone-exception-escape): pybind11 throws only if the GIL is not held
  struct Known {
    py::weakref module;
    py::object name;
    int model = -1;
  };

  const Known* find(py::handle module) const {
    const auto entry = known_.find(module.ptr());
    const bool same = entry != known_.end() && entry->second.module().is(module);
    return same ? &entry->second : nullptr;
  }

  // `caller` is the name of the module that calls it without owning it, or null.
  const Known& learn(py::handle module, py::handle caller) {
    if (known_.size() > kMostSites) known_.clear();
    const py::object kind = stolen_or_throw(PyType_GetName(Py_TYPE(module.ptr())));
    std::unordered_map<PyObject*, Known> found;
    walk(module,
         caller ? stolen_or_throw(PyUnicode_FromFormat("%U.(%U)", caller.ptr(), kind.ptr())) : kind,
         found, 0);
    for (auto& [address, each] : found) known_[address] = std::move(each);
    return known_[module.ptr()];
  }

 private:
  static py::dict members(py::handle module, const char* kind) {
    const py::object fields = stolen_or_throw(PyObject_GenericGetDict(module.ptr(), nullptr));
    PyObject* found = PyDict_GetItemString(fields.ptr(), kind);
    return found != nullptr && PyDict_Check(found) ? py::reinterpret_borrow<py::dict>(found)
                                                   : py::dict();
  }

  void walk(py::handle module, const py::object& name, std::unordered_map<PyObject*, Known>& found,
            int depth) {
    if (depth > kDeepestModule || found.contains(module.ptr())) return;
    const py::dict parts = members(module, "_modules");
    const bool model = !parts.empty() || !members(module, "_parameters").empty();
    found[module.ptr()] = {.module = py::weakref(module),
                           .name = names_.attr("setdefault")(name, name),
                           .model = model ? static_cast<int>(models_++ % (1U << 30U)) : -1};
    for (const auto [key, part] : parts) {
      if (part.is_none() || !PyUnicode_Check(key.ptr())) continue;
      walk(part, stolen_or_throw(PyUnicode_FromFormat("%U.%U", name.ptr(), key.ptr())), found,
           depth + 1);
    }
  }

  std::unordered_map<PyObject*, Known> known_;
  py::dict names_;  // so that equal names are one object
  unsigned models_ = 0;
};

// Under the GIL.
class FrameReader {
 public:
  FrameReader(py::handle module_call, py::handle optimizer_step, py::list libraries)
      : module_call_(py::reinterpret_borrow<py::object>(module_call)),
        optimizer_step_(py::reinterpret_borrow<py::object>(optimizer_step)),
        libraries_(std::move(libraries)) {}

  const py::list& sites() const { return sites_; }

  void describe(Origin& origin) {
    c10::SmallVector<py::object, 16> calls;  // of modules, the innermost first
    py::object own_frame;
    py::object own_code;
    bool in_optimizer = false;
    for (auto frame =
             py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
         frame; frame = py::reinterpret_steal<py::object>(
                    reinterpret_cast<PyObject*>(PyFrame_GetBack(as_frame(frame))))) {
      const py::object code = stolen_or_throw(PyFrame_GetCode(as_frame(frame)));
      if (code.is(module_call_)) {
        calls.push_back(frame);
      } else if (code.is(optimizer_step_)) {
        in_optimizer = true;
      } else if (!own_frame && !is_library(code)) {
        own_frame = frame;
        own_code = code;
      }
    }
    // An optimizer may run the forward pass, through a closure.
    const Phase phase = !calls.empty() || c10::GradMode::is_enabled() ? Phase::kForward
                        : in_optimizer                                ? Phase::kOptimizer
                                                                      : Phase::kOther;
    origin.phase = static_cast<int>(phase);
    py::object name = py::none();
    if (!calls.empty()) {
      origin.model = module_of(calls.back()).model;
      origin.call = number_of(calls.back());
      name = module_of(calls).name;
    }
    origin.site = site_of(name, own_frame, own_code);
  }

 private:
  // The frame of a module's call has no other variables than its arguments, so a view of them keeps
  // nothing alive for longer.
  static py::object locals_of(py::handle frame) {
    return stolen_or_throw(PyFrame_GetLocals(as_frame(frame)));
  }

  const ModuleNames::Known& module_of(c10::ArrayRef<py::object> calls) {
    const py::object module = locals_of(calls.front())[self_];
    if (const auto* known = names_.find(module)) return *known;
    const py::object caller = calls.size() > 1 ? module_of(calls.slice(1)).name : py::object();
    const auto* known = names_.find(module);
    return known != nullptr ? *known : names_.learn(module, caller);
  }

  // A frame's address is used again, and holding the frame would keep the module's inputs alive.
  std::int64_t number_of(py::handle frame) {
    const py::object locals = locals_of(frame);
    if (PySequence_Contains(locals.ptr(), mark_.ptr()) != 1) locals[mark_] = ++calls_;
    return locals[mark_].cast<std::int64_t>();
  }

  bool is_library(const py::object& code) {
    if (const auto entry = codes_.find(code.ptr()); entry != codes_.end()) {
      return entry->second.second;
    }
    if (codes_.size() >= kMostSites) return true;
    const py::object file = code.attr("co_filename");
    bool library = false;
    for (const py::handle part : libraries_) {
      library = library || PyUnicode_Contains(file.ptr(), part.ptr()) == 1;
    }
    codes_[code.ptr()] = {code, library};
    return library;
  }

  int site_of(const py::object& name, py::handle frame, py::handle code) {
    const Place place{name.ptr(), code.ptr(), frame ? PyFrame_GetLasti(as_frame(frame)) : 0};
    if (const auto entry = places_.find(place); entry != places_.end()) return entry->second;
    if (places_.size() >= kMostSites) return -1;
    if (frame) {
      sites_.append(
          py::make_tuple(name, code.attr("co_filename"), PyFrame_GetLineNumber(as_frame(frame))));
    } else {
      sites_.append(py::make_tuple(name, py::none(), py::none()));
    }
    return places_[place] = static_cast<int>(sites_.size()) - 1;
  }

  using Place = std::tuple<PyObject*, PyObject*, int>;  // `names_` and `codes_` keep these alive

  const py::object module_call_;
  const py::object optimizer_step_;
  const py::list libraries_;
  const py::str self_{"self"};
  const py::str mark_{"__ebbtide_call__"};
  ModuleNames names_;
  std::unordered_map<PyObject*, std::pair<py::object, bool>> codes_;
  std::map<Place, int> places_;
  py::list sites_;
  std::int64_t calls_ = 0;
};

std::atomic<FrameReader*> watched_frames{nullptr};  // never destroyed, since it may outlive Python

void read_frames(Origin& origin) {
  thread_local constinit Seconds rested_at = 0;
  FrameReader* frames = watched_frames;
  const Seconds start = now();
  if (frames == nullptr || rested_at > start + kMostCredit / kShareForWaits ||
      Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) {
    return;
  }
  const py::gil_scoped_acquire gil;
  if (const Seconds wait = now() - start; wait > kLongWait) {
    rested_at = std::max(rested_at, start) + wait / kShareForWaits;
  }
  // A collection would run the program's finalizers in the middle of this.
  const auto collect_again = c10::make_scope_exit([enabled = PyGC_Disable()] {
    if (enabled != 0) PyGC_Enable();
  });
  const py::error_scope keep_the_error_in_flight;
  frames->describe(origin);
}

}  // namespace

void watch_frames(py::handle module_call, py::handle optimizer_step, const py::list& libraries) {
  if (watched_frames == nullptr)
    watched_frames = new FrameReader(module_call, optimizer_step, libraries);
}

py::list sites() { return watched_frames == nullptr ? py::list() : watched_frames.load()->sites(); }

void note_origin(Engine& engine, const Operation& operation) noexcept try {
  if (operation.traced_in == 0) return;
  Origin origin;
  if (const std::optional<NodeNumber> node = operation.context.node) {
    origin.phase = static_cast<int>(Phase::kBackward);
    origin.node = *node == kAnyNode ? -1 : static_cast<std::int64_t>(*node);
  } else {
    origin.node = static_cast<std::int64_t>(at::sequence_number::peek());
    if (engine.with_lock(
            [&] { return engine.session().trace_known_origin(operation, origin.node); }))
      return;
    read_frames(origin);
  }
  engine.with_lock([&] { engine.session().trace_origin(operation, origin, origin.site >= 0); });
} catch (const std::exception& error) {
  log_debug("could not tell where ", operation.info.name, " comes from: ", error.what());
}

}  // namespace ebbtide
