// Turns a kernel's code into C++, in the terms of add2/chain.h.
#pragma once

#include "../schedule/code.h"

namespace add2::fuse {

// The source defines the functor add2::Op, whose state is the kernel's numbers.
std::string source_of(const Code& code);

}  // namespace add2::fuse
