#include "graph.h"

#include <map>

namespace add2::fuse {

const char* spelled(const char* format,
                    std::initializer_list<std::variant<int64_t, const char*>> parts) {
  using Key = std::array<intptr_t, 8>;
  static auto& all = *new std::map<Key, std::string>;
  Key key{intptr_t(format)};
  std::transform(parts.begin(), parts.end(), key.begin() + 1, [](const auto& part) {
    return std::visit([](auto value) { return intptr_t(value); }, part);
  });
  std::string& text = all[key];
  if (!text.empty()) return text.c_str();
  text = format;
  for (const auto& part : parts)
    text.replace(text.find("{}"), 2,
                 std::visit([](auto x) -> std::string { return c10::str(x); }, part));
  return text.c_str();
}

Node* Step::pending_argument() const {
  for (const Operand& operand : operands) {
    if (operand.argument >= 0 && operand.node->step) return operand.node.get();
  }
  return nullptr;
}

}  // namespace add2::fuse
