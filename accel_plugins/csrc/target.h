// What the bridge and the compiled path share.

#pragma once

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace py = pybind11;

// Unnamed, so that two modules that include one header can be loaded together.
namespace {

using namespace c10d;
using at::Tensor;
using Tensors = std::vector<Tensor>;
using TensorLists = std::vector<Tensors>;
using Sizes = std::vector<int64_t>;
using WorkPtr = c10::intrusive_ptr<Work>;

// Owns a Python object that torch may call or drop on any thread, even after the interpreter has ended.
class Target {
 public:
  Target() = default;
  explicit Target(py::object object) : object_(std::move(object)) {}

  ~Target() {
    if (object_ && Py_IsInitialized()) {
      py::gil_scoped_acquire gil;
      object_ = py::object();
    } else {
      object_.release();
    }
  }

  template <class Result, class... Arguments>
  Result call(const char* method, Arguments&&... arguments) const {
    py::gil_scoped_acquire gil;
    return object_.attr(method)(arguments...).template cast<Result>();
  }

  // These need the GIL.
  const py::object& object() const { return object_; }
  void set(py::object object) { object_ = std::move(object); }

 private:
  py::object object_;
};

using Shared = std::shared_ptr<Target>;

// With the GIL. `None` gives null.
[[maybe_unused]] Shared share(py::handle object) {
  return object.is_none() ? nullptr : std::make_shared<Target>(py::reinterpret_borrow<py::object>(object));
}

// Says whether a `CountedDict` of `engine/threads.py` holds anything.
class Count {
 public:
  explicit Count(py::buffer size) : owner_(share(size)), size_(static_cast<long*>(size.request().ptr)) {}
  explicit operator bool() const { return __atomic_load_n(size_, __ATOMIC_RELAXED); }

 private:
  Shared owner_;
  const long* size_;
};

}  // namespace
