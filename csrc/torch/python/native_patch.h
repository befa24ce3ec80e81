// Wrapping a function or method that is written in C.
#pragma once

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>

#include "python/python_errors.h"

namespace ebbtide {

// For a function that C calls. Returns `failure` with Python's error set, if `function` throws.
template <typename Result, typename Function>
Result or_python_error(Result failure, Function function) noexcept {
  try {
    try {
      return function();
    } catch (...) {
      rethrow_for_python();
    }
  } catch (pybind11::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return failure;
}

// Python keeps C functions of every signature under one type.
template <typename To, typename From>
To cast_function(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

// The function keeps its Python object, and only calls another C function. So it still passes every
// test of identity, as in `__torch_function__` and Dynamo, and names that were imported earlier get
// the wrapper too. Each instantiation wraps one function, once.
//
// `Wrapper::call(subject, original)` gets a method's `self`, or a function's first positional
// argument if it has one.
template <typename Wrapper, int kInstance = 0>
class NativePatch {
 public:
  static void apply(pybind11::handle callable) {
    if (original_ != nullptr) return;
    PyObject* object = callable.ptr();
    is_method_ = Py_IS_TYPE(object, &PyMethodDescr_Type);
    TORCH_CHECK(is_method_ || PyCFunction_Check(object),
                "ebbtide: ", std::string(pybind11::repr(callable)),
                " is not the built-in function that was expected. Upgrade ebbtide, or open the "
                "session before the library that replaces it is imported.");
    PyMethodDef*& slot = is_method_ ? reinterpret_cast<PyMethodDescrObject*>(object)->d_method
                                    : reinterpret_cast<PyCFunctionObject*>(object)->m_ml;
    definition_ = *slot;
    original_ = std::exchange(definition_.ml_meth, wrapper_for(definition_.ml_flags));
    slot = &definition_;
  }

 private:
  template <typename... Arguments>
  static PyCFunction wrapper() {
    PyObject* (*function)(PyObject*, Arguments...) = &call<Arguments...>;
    return cast_function<PyCFunction>(function);
  }

  static PyCFunction wrapper_for(int flags) {
    using Vector = PyObject* const*;
    const bool keywords = (flags & METH_KEYWORDS) != 0;
    if ((flags & METH_FASTCALL) != 0) {
      return keywords ? wrapper<Vector, Py_ssize_t, PyObject*>() : wrapper<Vector, Py_ssize_t>();
    }
    return keywords ? wrapper<PyObject*, PyObject*>() : wrapper<PyObject*>();
  }

  template <typename... Rest>
  static PyObject* first_of(PyObject* const* arguments, Py_ssize_t count, Rest... /*rest*/) {
    return count > 0 ? arguments[0] : nullptr;
  }

  template <typename... Rest>
  static PyObject* first_of(PyObject* arguments, Rest... /*rest*/) {
    if ((definition_.ml_flags & METH_VARARGS) == 0) return arguments;
    return PyTuple_GET_SIZE(arguments) > 0 ? PyTuple_GET_ITEM(arguments, 0) : nullptr;
  }

  template <typename... Arguments>
  static PyObject* call(PyObject* self, Arguments... arguments) {
    const auto original = [&] {
      return cast_function<PyObject* (*)(PyObject*, Arguments...)>(original_)(self, arguments...);
    };
    return Wrapper::call(is_method_ ? self : first_of(arguments...), original);
  }

  static inline PyMethodDef definition_{};
  static inline PyCFunction original_ = nullptr;
  static inline bool is_method_ = false;
};

}  // namespace ebbtide
