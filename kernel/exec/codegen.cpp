#include "codegen.h"

#include <c10/util/StringUtil.h>

namespace add2::fuse {
namespace {

class Source {
 public:
  explicit Source(const Code& code) : last_(code.back().kind) {
    for (size_t place = 0; place < code.size(); ++place) {
      const Instruction& it = code[place];
      if (it.kind == Kind::Store) {
        store(it);
      } else if (it.kind == Kind::Term) {
        outputs_.push_back(value(it.input[0]) + ".wide()");
      } else if (it.kind != Kind::Rowwise && it.kind != Kind::Grid) {
        if (it.kind == Kind::Apply && code[it.input[0]].is_iota()) {
          const int seed = code[it.input[it.inputs - 5]].slot;
          preparation_ += c10::str(" RandomStream::resolve(numbers + ", seed, ");");
        }
        if (it.is_checksummed)
          checksum_ += c10::str(" ^ bit_cast<uint32_t>(", value(place), ".wide())");
        body_ += c10::str("    const auto ", value(place), " = ", expression(it), ";\n");
      }
    }
  }

  std::string text() const {
    std::string text = "#include \"add2/chain.h\"\n";
    if (last_ == Kind::Rowwise) text += "#include \"add2/device/rowwise.h\"\n";
    if (last_ == Kind::Grid) text += "#include \"add2/device/reductions.h\"\n";
    if (outputs_.empty()) return text;
    text += c10::str("namespace add2::chain {\n",  //
                     "struct Program : Functor<", inputs_.size(), ", ", outputs_.size(), "> {\n",
                     "  static constexpr bool kTakesNumbers = false, kIsHeavy = true;\n",
                     "  uint64_t numbers[", std::max(numbers_, 1), "];\n");
    std::string parameters = listed(inputs_), results = listed(outputs_);
    if (last_ == Kind::Grid) text += "  using Slots = Types<" + listed(input_slots_) + ">;\n";
    if (last_ == Kind::Rowwise) {
      text += c10::str("  static constexpr int kReductions = ", orders_.size(), ";\n",
                       "  using Orders = Types<", listed(orders_), ">;\n",  //
                       "  using Slots = Types<", listed(output_slots_), ", ", listed(input_slots_),
                       ">;\n", "  ADD2_FN void prepare() {", preparation_, " }\n");
      parameters = "const Array<uint64_t, kReductions + 1>& reduced, " + parameters;
      results += terms_ + ", " + checksum_;
    }
    return c10::str(text, "  ADD2_FN auto operator()(", parameters, ") const {\n", body_,
                    "    return outputs(", results, ");\n  }\n};\n}\n",
                    "namespace add2 { using Op = chain::Program; }\n");
  }

 private:
  using Kind = Instruction::Kind;
  using Texts = std::vector<std::string>;

  static std::string value(size_t place) { return c10::str("v", place); }
  static std::string listed(const Texts& items) { return c10::Join(", ", items); }

  static std::string sources(const Instruction& it) {
    Texts all;
    for (const int source : it.sources()) all.push_back(value(source));
    return listed(all);
  }

  static std::string& slot(Texts& slots, const Instruction& access) {
    slots.resize(std::max<size_t>(slots.size(), access.slot + 1));
    return slots[access.slot];
  }

  static std::string slot_type(const Instruction& access) {
    return c10::str("cuda::Slot<", name_of(access.dtype), ", ", int(access.extent), ">");
  }

  void store(const Instruction& it) {
    slot(output_slots_, it) = slot_type(it);
    std::string& output = slot(outputs_, it);
    const std::string stored = value(it.input[0]);
    // The two halves may come in either order.
    output = it.half < 0 ? stored + ".for_output()"
             : it.half == 0
                 ? c10::str("paired<", name_of(slot_dtype(it)), ">(", stored, ", ", output)
                 : output + stored + ")";
  }

  std::string expression(const Instruction& it) {
    const char* const type = name_of(it.dtype);
    switch (it.kind) {
      case Kind::Load: {
        const std::string name = c10::str("x", int(it.slot));
        slot(inputs_, it) = c10::str(name_of(slot_dtype(it)), " ", name);
        slot(input_slots_, it) = slot_type(it);
        return it.half < 0 ? c10::str("Moved<", type, ">{", name, "}")
                           : c10::str("half_of<", type, ">(", name, ", ", int(it.half), ")");
      }
      case Kind::Number: return c10::str("number<", type, ">(numbers[", numbers_++, "])");
      case Kind::Cast: return c10::str("as<", type, ">(", value(it.input[0]), ")");
      case Kind::Bound: return "bounded(" + sources(it) + ")";
      case Kind::Gather: return c10::str("gathered<", type, ">(", sources(it), ")");
      case Kind::Reduce:
        orders_.push_back(it.functor);
        terms_ += ", " + value(it.input[0]) + ".wide(), " +
                  (it.inputs > 1 ? value(it.input[1]) + ".wide()" : "0.f");
        return c10::str("number<", type, ">(reduced[", orders_.size() - 1, "])");
      default: return application(it);
    }
  }

  static std::string application(const Instruction& it) {
    Texts members{"0"}, arguments;
    for (int i = 0; i < it.members; ++i) members.push_back(value(it.input[it.inputs + i]));
    for (int i = 0; i < it.inputs; ++i)
      arguments.push_back(it.uncast >> i & 1 ? "uncast(" + value(it.input[i]) + ")"
                                             : value(it.input[i]));
    return c10::str("apply<", name_of(it.common), ", ", name_of(it.dtype), ">(functor<", it.functor,
                    ", ", name_of(it.common), ">(", listed(members), "), ", listed(arguments), ")");
  }

  Kind last_;
  std::string body_, preparation_, terms_, checksum_ = "0u";
  Texts inputs_, outputs_, input_slots_, output_slots_, orders_;
  int numbers_ = 0;
};

}  // namespace

std::string source_of(const Code& code) { return Source(code).text(); }

}  // namespace add2::fuse
