// All that decides what a call of a torch function does, but for its tensors' contents and the
// values of its ordinary numbers.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>

#include "../python/arguments.h"
#include "workspace.h"

namespace add2::fuse {

using Words = std::vector<int64_t>;

// A Python object, and the T in it. Asking pybind11 for that at every use would cost a lookup.
template <class T>
struct Held {
  py::object object = py::none();
  const T* value = nullptr;
};

// A memo from words to Python objects that are a T or None. It starts again when it is full.
template <class T>
class Memo {
 public:
  template <class Make>
  Held<T> find(const Words& key, const Make& make) {
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    const Words own_key = key;  // Making it runs Python, and so perhaps other threads.
    Held<T> made{make()};
    made.value = made.object.template cast<const T*>();
    if (known_.size() >= kCapacity) clear();
    known_.emplace(own_key, made);
    return made;
  }

  void clear() { std::exchange(known_, {}); }

 private:
  static constexpr size_t kCapacity = 8192;

  struct Hash {
    size_t operator()(const Words& words) const {
      return std::hash<std::string_view>()(
          {reinterpret_cast<const char*>(words.data()), 8 * words.size()});
    }
  };

  std::unordered_map<Words, Held<T>, Hash> known_;
};

// Whether a fused kernel could be given this tensor.
inline bool is_fusable(const at::Tensor& tensor) {
  return is_plain(tensor) && !has_tangent(tensor) && !tensor.is_complex() && tensor.numel() > 0 &&
         Range(tensor, 0).begin % tensor.element_size() == 0 &&
         bytes_needed(tensor) <= tensor.storage().nbytes();
}

struct Signature {
  Words words;
  c10::SmallVector<PyObject*, 8> tensors;  // In the order of the arguments, depth first.
  c10::SmallVector<Number, 4> numbers;
  bool is_whole = true;  // False if an argument is of no kind that is understood.

  // With `has_numbers`, a number that is an argument by itself is a value, and not a size or an
  // axis.
  void read(PyObject* function, PyObject* args, PyObject* keywords, bool has_numbers) {
    words.assign({reinterpret_cast<intptr_t>(function),
                  c10::GradMode::is_enabled() && !c10::InferenceMode::is_enabled(),
                  int(c10::get_default_dtype_as_scalartype())});
    tensors.clear(), numbers.clear(), is_whole = true;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); ++i)
      read(PyTuple_GET_ITEM(args, i), has_numbers);
    PyObject *name, *value;
    for (Py_ssize_t i = 0; keywords && PyDict_Next(keywords, &i, &name, &value);)
      read(name, false), read(value, has_numbers);
    if (tensors.empty()) return;
    const at::DeviceType type = tensor(0).is_cuda() ? at::kCUDA : at::kCPU;
    words.push_back(
        at::autocast::is_autocast_enabled(type) ? int(at::autocast::get_autocast_dtype(type)) : -1);
  }

  const at::Tensor& tensor(size_t i) const { return THPVariable_Unpack(tensors[i]); }

 private:
  void read(PyObject* object, bool is_value) {
    words.push_back(reinterpret_cast<intptr_t>(Py_TYPE(object)));
    if (PyFloat_Check(object) || PyLong_Check(object)) return read_number(object, is_value);
    if (PyTuple_Check(object) || PyList_Check(object)) {
      words.push_back(PySequence_Fast_GET_SIZE(object));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i)
        read(PySequence_Fast_GET_ITEM(object, i), false);
    } else if (PySlice_Check(object)) {
      const auto* slice = reinterpret_cast<PySliceObject*>(object);
      read(slice->start, false), read(slice->stop, false), read(slice->step, false);
    } else if (object == Py_None || object == Py_Ellipsis) {
    } else if (THPDtype_Check(object) || THPMemoryFormat_Check(object) || THPLayout_Check(object)) {
      words.push_back(reinterpret_cast<intptr_t>(object));
    } else if (PyUnicode_CheckExact(object) || THPDevice_Check(object)) {
      words.push_back(PyObject_Hash(object));
    } else if (THPVariable_Check(object)) {
      read_tensor(object);
    } else {
      is_whole = false;
    }
  }

  void read_number(PyObject* object, bool is_value) {
    const auto number = python::as_scalar(object);
    if (!number) return void(is_whole = false);
    // No dtype of its kind overflows at an ordinary number, so none is an error unless all are.
    const double value = number->toDouble();
    const bool is_ordinary = number->isFloatingPoint()
                                 ? std::abs(value) <= 65504
                                 : !number->isBoolean() && 0 <= value && value <= 127;
    if (is_value && !number->isBoolean()) {
      numbers.push_back(number->isFloatingPoint() ? Number(number->toDouble())
                                                  : Number(number->toLong()));
    }
    words.push_back(is_value && is_ordinary);
    if (!words.back())
      words.push_back(number->isFloatingPoint() ? bit_cast<int64_t>(number->toDouble())
                                                : number->toLong());
  }

  void read_tensor(PyObject* object) {
    tensors.push_back(object);
    const at::Tensor& given = THPVariable_Unpack(object);
    if (!THPVariable_CheckExact(object) || !is_fusable(given)) return void(is_whole = false);
    words.insert(words.end(), {int(given.scalar_type()), given.get_device(), given.requires_grad(),
                               given.dim()});
    words.insert(words.end(), given.sizes().begin(), given.sizes().end());
    words.insert(words.end(), given.strides().begin(), given.strides().end());
  }
};

}  // namespace add2::fuse
