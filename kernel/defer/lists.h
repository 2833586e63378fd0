// Pending calls of the `_foreach_*` operators, as an optimizer makes them.
//
// The calls on one set of lists form a table, with a column for each list and a row for each
// parameter. Their steps are recorded once, for a row that stands for all, and are scheduled like
// any others. One kernel then runs over all the rows, and reads and writes each tensor once.
//
// No guard protects these tensors. So lists are recorded only in a call that runs nothing but
// torch's operators, and any operator that is given one of their storages runs them first.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "../ir/lazy_tensor.h"

namespace add2::fuse {

// One call, as its lowering has read it. Its lists are alike in every row, and their items dense.
struct ListCall {
  Pointwise formula;  // Its operands are the lists, in order.
  std::shared_ptr<const Invocation> invocation;
  c10::SmallVector<std::pair<int, Arguments>, 3> lists = {};  // With the numbers of the arguments.
  // Empty, unless the formula's last number differs from row to row.
  std::vector<uint64_t> row_numbers = {};
};

class Lists {
 public:
  using Claim = c10::function_ref<void(c10::ArrayRef<const Tensor*>)>;

  Lists();
  ~Lists();

  bool is_empty() const { return tables_.empty(); }

  // Whether a pending call may use the tensor's memory. A storage that is not resizable may have
  // borrowed that of another.
  bool holds(const Tensor& tensor) const {
    if (is_empty()) return false;
    const c10::Storage& storage = storage_of(tensor);
    return storage && (!storage.resizable() || storages_.count(storage.unsafeGetStorageImpl()));
  }

  // Returns the call's results, of which one in place has none, or nothing if it declines. `claim`
  // must run all the pending work on some tensors, that of these lists included.
  std::optional<std::vector<Tensor>> record(ListCall call, Claim claim);

  size_t tables() const { return tables_.size(); }
  void run(size_t kept);

 private:
  class Table;

  std::vector<std::unique_ptr<Table>> tables_;  // In the order of their last use.
  ska::flat_hash_set<const c10::StorageImpl*> storages_;
};

}  // namespace add2::fuse
