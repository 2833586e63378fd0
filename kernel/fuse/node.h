// The autograd node of a recorded program. It is made before the program's end is known, so that a
// promised tensor has its grad_fn from the start.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable.h>

#include "workspace.h"

namespace add2::fuse {

using Tensors = torch::autograd::variable_list;

class FusedBackward final : public torch::autograd::Node {
 public:
  // torch changed the kind of pointer that owns a node.
  using Pointer = decltype(torch::autograd::Edge::function);

  template <class Owner = Pointer>
  static Owner make() {
    if constexpr (std::is_same_v<Owner, std::shared_ptr<Node>>) {
      return std::make_shared<FusedBackward>();
    } else {
      return make_counted<std::conditional_t<true, FusedBackward, Owner>>();
    }
  }

  // The engine wants a node's number to exceed those of its inputs, and fixes it once the node has
  // a consumer, which here may be before all inputs are known. So it is far above any earlier one.
  FusedBackward() {
    static std::atomic<uint64_t> made{0};
    topological_nr_ = ++made << 24;
  }

  ~FusedBackward() override {
    if (!gradients_ || !Py_IsInitialized()) return;
    const py::gil_scoped_acquire locked;
    gradients_.dec_ref();
  }

  std::string name() const override { return "add2::FusedBackward"; }

  // `uses` has an input once for each time that the program reads it.
  void finish(py::object gradients, const Tensors& uses, const Tensors& saved,
              std::vector<Number> numbers) {
    for (const Tensor& input : uses)
      next_edges().push_back(torch::autograd::impl::gradient_edge(input));
    numbers_ = std::move(numbers);
    gradients_ = gradients.release();
    for (const Tensor& input : saved) {
      storages_.push_back(input.storage().unsafeGetStorageImpl());
      saved_.emplace_back(input, /*is_output=*/false);
    }
  }

  // The function is about to overwrite this. Eager may have saved a result where we saved the
  // input.
  void preserve(const Tensor& overwritten) {
    for (size_t i = 0; i < saved_.size(); ++i) {
      if (storages_[i] != overwritten.storage().unsafeGetStorageImpl() || saved_[i].has_hooks())
        continue;
      saved_[i] = torch::autograd::SavedVariable(saved_[i].unpack().clone(), /*is_output=*/false);
      storages_[i] = nullptr;
    }
  }

  // Whether each use of an input gets a gradient of its own. Eager adds them one by one to what
  // later consumers have sent, which rounds otherwise than adding their sum.
  bool keeps_uses_apart = false;

 private:
  template <class Self>
  static auto make_counted() {
    return c10::make_intrusive<Self>();
  }

  void release_variables() override {
    for (auto& variable : saved_) variable.reset_data();
  }

  Tensors apply(Tensors&& grads) override {
    TORCH_CHECK(gradients_, "add2.fuse: the call that made this tensor failed");
    Tensors saved;
    for (const auto& variable : saved_) saved.push_back(variable.unpack());
    std::vector<bool> needed;
    for (size_t i = 0; i < num_outputs(); ++i) needed.push_back(task_should_compute_output(i));

    const py::gil_scoped_acquire locked;
    Tensors result;
    for (const py::handle gradient : gradients_(saved, grads, needed, numbers_, keeps_uses_apart)) {
      result.push_back(gradient.is_none() ? Tensor() : gradient.cast<Tensor>());
    }
    return result;
  }

  py::handle gradients_;
  std::vector<torch::autograd::SavedVariable> saved_;
  std::vector<const c10::StorageImpl*> storages_;
  std::vector<Number> numbers_;
};

}  // namespace add2::fuse
