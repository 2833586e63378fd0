// Views under the recorder. torch makes every view. A view of a tensor on which work is pending is
// then given that tensor's type, so that it reports its own accesses.
#pragma once

#include <torch/library.h>

#include "access.h"

namespace add2::fuse {

// Below autograd. torch has no kernel of its own under this key.
constexpr c10::DispatchKey kLowKey = c10::DispatchKey::CustomRNGKeyId;

// Whether no mode, transform or special kind of tensor takes part in a call.
inline bool are_ordinary(c10::DispatchKeySet keys) {
  // An absent bias is a tensor without a device, which brings the second of these.
  constexpr c10::DispatchKeySet kOrdinary =
      kPlainKeys |
      c10::DispatchKeySet({c10::DispatchKey::BackendSelect, c10::DispatchKey::AutogradOther});
  return (keys | kOrdinary) == kOrdinary;
}

// `high` is for the recorder's key, and `low` for kLowKey.
void register_views(torch::Library& high, torch::Library& low);

}  // namespace add2::fuse
