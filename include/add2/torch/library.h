// How every operator is registered with torch's dispatcher.
#pragma once

#include <torch/library.h>

namespace add2 {

// An operator is a composite: a function that runs our kernel on plain tensors, and is spelled in
// ATen operators for all else. That one rule gives it meta and fake kernels, vmap, forward-mode AD,
// DTensor sharding and export, and lets torch.compile see through it and fuse it.
template <class Function>
void define(torch::Library& library, const std::string& schema, Function* function) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd,
                         c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl(name.c_str(), torch::dispatch(key, function));
  }
}

}  // namespace add2
