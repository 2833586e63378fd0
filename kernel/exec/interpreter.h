// Runs a kernel's code on whole tensors, with torch's own operator for each step.
#pragma once

#include "../schedule/group.h"

namespace add2::fuse {

// It keeps nothing of the graph, and so may outlive the group.
class Interpreter {
 public:
  struct Outcome {
    std::vector<Tensor> values;  // Of each instruction; undefined inside one of torch's operators.
    // Another order of a sum would change hardly any 16-bit result. So a kernel that goes row by
    // row also gives a checksum for each: the exclusive or of some floats before they are rounded.
    Tensor checksums;
    Numbers numbers;  // For the kernel. Its gathers are pointed at tables among the values.
    std::vector<Tensor> tables;
  };

  explicit Interpreter(const FusionGroup& group);

  const Code& code() const { return code_; }

  // Its operators, for a message.
  std::string names() const;

  // `loaded` gives the tensor of each Load. Those broadcast to `sizes`.
  Outcome run(at::IntArrayRef sizes, at::Device device,
              c10::function_ref<Tensor(const Instruction&)> loaded) const;

 private:
  // How one instruction's value is computed.
  struct Call {
    struct Argument {
      int place;  // -1 if this result does not depend on it.
      bool is_cast;
      at::DimVector sizes;
    };

    std::shared_ptr<const Invocation> invocation = nullptr;
    c10::SmallVector<Operand, 2> operands = {};
    std::vector<Argument> arguments = {};  // For each operand.
    int output = 0;
    std::optional<Pointwise> primitive = {};
    at::ScalarType dtype = {};
  };

  static Call call_of(const Step& step, int place, const FusionGroup& group);
  static Tensor result_of(const Call& call, const Instruction& it,
                          const std::vector<Tensor>& values, int64_t rows, bool widens = false);

  Code code_;
  Numbers numbers_;
  std::vector<Call> calls_;
};

}  // namespace add2::fuse
