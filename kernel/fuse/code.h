// What a fused kernel does to one element, and that as C++. It holds no size, stride, address or
// number, so equal layers share a kernel, at any length.
#pragma once

#include <array>
#include <sstream>
#include <string_view>

#include "add2/plan.h"

namespace add2::fuse {

constexpr int kMaxNumbers = 128;

// An instruction's value is known by the instruction's place.
struct Instruction {
  enum class Kind : uint8_t { Load, Number, Cast, Apply, Store };
  static constexpr int kMaxInputs = 6;

  const char* functor = nullptr;
  Kind kind;
  DType dtype, common = {};
  uint8_t slot = 0;     // Which of the kernel's inputs, numbers or outputs.
  int8_t half = -1;     // Of a slot that is two neighbours in memory.
  uint8_t inputs = 0;   // The functor's arguments, which are followed by its members.
  uint8_t members = 0;
  uint8_t uncast = 0;   // Bit i: input i is not cast to the common dtype.
  std::array<uint32_t, kMaxInputs> input = {};
};

static_assert(std::has_unique_object_representations_v<Instruction>, "its bytes are a key");

using Code = std::vector<Instruction>;

inline std::string_view bytes_of(const Code& code) {
  return {reinterpret_cast<const char*>(code.data()), code.size() * sizeof(Instruction)};
}

// The integer that holds two elements.
inline DType pair_of(DType dtype) { return DType(int(DType::Int16) + ceil_log2(size_of(dtype))); }

inline DType slot_dtype(const Instruction& access) {
  return access.half < 0 ? access.dtype : pair_of(access.dtype);
}

// Defines add2::Op, a functor whose state is its numbers.
inline std::string source_of(const Code& code) {
  using Kind = Instruction::Kind;
  std::vector<std::string> inputs, outputs;
  std::ostringstream body;
  int numbers = 0;
  const auto slot = [](std::vector<std::string>& slots, const Instruction& access) -> auto& {
    return slots.resize(std::max<size_t>(slots.size(), access.slot + 1)), slots[access.slot];
  };
  const auto value = [](size_t place) { return "v" + std::to_string(place); };

  for (size_t place = 0; place < code.size(); ++place) {
    const Instruction& it = code[place];
    const std::string type = name_of(it.dtype), x = "x" + std::to_string(it.slot);
    if (it.kind == Kind::Store) {
      std::string& output = slot(outputs, it);
      const std::string stored = value(it.input[0]), both = name_of(slot_dtype(it));
      output = it.half < 0    ? stored + ".for_output()"
               : it.half == 0 ? "paired<" + both + ">(" + stored + ", " + output
                              : output + stored + ")";
      continue;
    }
    body << "    const auto " << value(place) << " = ";
    if (it.kind == Kind::Load) {
      slot(inputs, it) = name_of(slot_dtype(it)) + (" " + x);
      it.half < 0 ? body << "Moved<" << type << ">{" << x << "}"
                  : body << "half_of<" << type << ">(" << x << ", " << int(it.half) << ")";
    } else if (it.kind == Kind::Number) {
      body << "number<" << type << ">(numbers[" << numbers++ << "])";
    } else if (it.kind == Kind::Cast) {
      body << "as<" << type << ">(" << value(it.input[0]) << ")";
    } else {
      body << "apply<" << name_of(it.common) << ", " << type << ">(functor<" << it.functor << ", "
           << name_of(it.common) << ">(0";
      for (int i = 0; i < it.members; ++i) body << ", " << value(it.input[it.inputs + i]);
      body << ")";
      for (int i = 0; i < it.inputs; ++i) {
        const std::string argument = value(it.input[i]);
        body << ", " << (it.uncast >> i & 1 ? "uncast(" + argument + ")" : argument);
      }
      body << ")";
    }
    body << ";\n";
  }

  const auto listed = [](const std::vector<std::string>& items) {
    std::string all;
    for (const std::string& item : items) all += (all.empty() ? "" : ", ") + item;
    return all;
  };
  std::ostringstream source;
  source << "#include \"add2/chain.h\"\n"
         << "namespace add2::chain {\n"
         << "struct Program : Functor<" << inputs.size() << ", " << outputs.size() << "> {\n"
         << "  static constexpr bool kTakesNumbers = false, kIsHeavy = true;\n"
         << "  uint64_t numbers[" << std::max(numbers, 1) << "];\n"
         << "  ADD2_FN auto operator()(" << listed(inputs) << ") const {\n"
         << body.str() << "    return outputs(" << listed(outputs) << ");\n"
         << "  }\n};\n}\n"
         << "namespace add2 { using Op = chain::Program; }\n";
  return source.str();
}

}  // namespace add2::fuse
