// The one lock that protects all of fuse's state.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/csrc/python_headers.h>

#include <mutex>
#include <utility>

namespace add2::fuse {

// Holds the lock for a scope. A thread that has to wait releases the GIL first, since the lock's
// holder may need it.
class Locked {
 public:
  Locked() {
    if (mutex().try_lock()) return;
    PyThreadState* const saved = holds_gil() ? PyEval_SaveThread() : nullptr;
    mutex().lock();
    if (saved) PyEval_RestoreThread(saved);
  }
  Locked(const Locked&) = delete;
  ~Locked() { mutex().unlock(); }

  static bool holds_gil() { return Py_IsInitialized() && PyGILState_Check(); }

  static std::recursive_mutex& mutex() {
    static auto& only = *new std::recursive_mutex;
    return only;
  }
};

// Sets a variable for a scope.
template <class T>
auto scoped(T& variable, T value) {
  return c10::make_scope_exit(
      [&variable, before = std::exchange(variable, value)] { variable = before; });
}

}  // namespace add2::fuse
