#include "lists.h"

#include "../exec/executor.h"
#include "../exec/kernel_cache.h"
#include "../operators/list_call.h"
#include "../python/arguments.h"
#include "../verify/own_data.h"

namespace add2::fuse {
namespace {

c10::StorageImpl* storage_impl_of(const Tensor& tensor) {
  return storage_of(tensor).unsafeGetStorageImpl();
}

// Whether a kernel may treat the items as separate memory that torch's allocator owns.
bool are_apart(c10::ArrayRef<const Tensor*> tensors) {
  std::vector<Range> ranges;
  ranges.reserve(tensors.size());
  for (const Tensor* tensor : tensors) {
    if (!tensor->storage().resizable() || bytes_needed(*tensor) > bytes_held(*tensor)) return false;
    ranges.emplace_back(*tensor);
  }
  return !ranges_overlap(std::move(ranges), {});
}

}  // namespace

class Lists::Table {
 public:
  Table(Arguments first, c10::Stream stream) : stream_(stream) {
    for (const c10::IValue& item : first) numel_ += item.toTensor().numel();
  }

  // Whether one more call with these lists may join.
  bool takes(Arguments list, c10::Stream stream) const {
    constexpr size_t kMaxCalls = 32;
    return stream == stream_ && calls_.size() < kMaxCalls && find(list) >= 0;
  }

  // A call has lists of both tables, whose rows are therefore alike.
  void absorb(Table&& other) {
    for (Call& call : other.calls_) {
      for (int& column : call.columns) column += columns_.size();
      call.target += columns_.size();
      calls_.push_back(std::move(call));
    }
    std::move(other.columns_.begin(), other.columns_.end(), std::back_inserter(columns_));
  }

  // The column that has these very tensors, or -1.
  int find(Arguments list) const {
    for (size_t c = 0; c < columns_.size(); ++c) {
      const auto is_same = [&](const c10::IValue& item, const Cell& cell) {
        const Tensor& x = item.toTensor();
        const Tensor& model = columns_[0].cells[&cell - columns_[c].cells.data()].tensor;
        return storage_impl_of(x) == cell.storage._unsafe_get_target() &&
               x.storage_offset() == cell.offset && x.scalar_type() == model.scalar_type() &&
               x.sizes() == model.sizes() &&
               ((x.is_contiguous() && model.is_contiguous()) || x.strides() == model.strides());
      };
      const std::vector<Cell>& cells = columns_[c].cells;
      if (std::equal(list.begin(), list.end(), cells.begin(), cells.end(), is_same)) return c;
    }
    return -1;
  }

  void erase_storages_from(ska::flat_hash_set<const c10::StorageImpl*>& storages) const {
    for (const Column& column : columns_) {
      for (const Cell& cell : column.cells) storages.erase(cell.storage._unsafe_get_target());
    }
  }

  int add_column(Arguments list) {
    Column& column = columns_.emplace_back();
    column.value = column.memory = std::make_shared<Node>();
    column.cells.reserve(list.size());
    for (const c10::IValue& item : list)
      column.cells.emplace_back(item.toTensor(), /*is_held=*/true);
    return columns_.size() - 1;
  }

  // `columns` are those of the call's lists.
  std::vector<Tensor> add_call(ListCall call, c10::SmallVector<int, 3> columns) {
    const NodePointer node = std::make_shared<Node>();
    node->step.reset(new Step{std::move(call.formula), row(), stream_, call.invocation});
    for (size_t i = 0; i < columns.size(); ++i)
      node->step->operands.push_back({{columns_[columns[i]].value, row()}, call.lists[i].first});
    note_recorded(*node->step);
    std::vector<Tensor> results;
    const int target =
        call.invocation->target >= 0 ? columns[0] : add_results(call.lists[0].second, results);
    columns_[target].value = node;
    calls_.push_back({node, std::move(columns), target, std::move(call.row_numbers)});
    return results;
  }

  void run() {
    const OnStream on_stream(stream_);
    Domain domain{row().sizes, {}};
    for (Column& column : columns_) {
      const auto is_alive = [](const Cell& cell) { return !cell.storage.expired(); };
      column.is_stored =
          column.value->step && std::any_of(column.cells.begin(), column.cells.end(), is_alive);
      if (!column.is_stored) continue;
      domain.stores.push_back(
          {Access::of(column.memory.get(), row()), Access::of(column.value.get(), row())});
    }
    if (domain.stores.empty()) return;
    const FusionGroup group(domain, FusionGroup::Style::Plain);
    // One call gains nothing over torch's kernel.
    if (calls_.size() == 1 || group.is_too_large()) return run_unfused(Log::Left::Reason::Alone);
    Program& program = KernelCache::get().program_of(group.code);
    const bool is_ready = is_ready_for_batches(program, group, stream_.device());
    if (log)
      log->add(program, group, *calls_[0].node->step), log->kernels.back().has_run = is_ready;
    if (!is_ready) return run_unfused(std::nullopt);
    is_verifying(stream_.device()) ? launch_and_compare(program, group) : launch(program, group);
  }

 private:
  // A result is not held, so that it needs no memory if the program has dropped it by the end.
  struct Cell {
    Cell(const Tensor& given, bool is_held)
        : tensor(is_held ? given : Tensor()),
          storage(storage_of(given).getWeakStorageImpl()),
          offset(given.storage_offset()) {}

    Tensor tensor;
    WeakStorage storage;
    int64_t offset;
  };

  struct Column {
    std::vector<Cell> cells;
    NodePointer memory, value;  // What it held at first, and what it is to hold.
    bool is_stored = false;
  };

  struct Call {
    NodePointer node;
    c10::SmallVector<int, 3> columns;
    int target;
    std::vector<uint64_t> row_numbers;
  };

  // The row that stands for all. Its length is their sum, so that `explain` counts their bytes.
  Layout row() const { return {columns_[0].cells[0].tensor.scalar_type(), {numel_}, {1}}; }

  // The results have no memory yet. As they are stale, any access to one runs the table first.
  int add_results(Arguments models, std::vector<Tensor>& results) {
    Column column{{}, std::make_shared<Node>(), nullptr};
    results.reserve(columns_[0].cells.size()), column.cells.reserve(results.capacity());
    for (const c10::IValue& item : models) {
      const Tensor& model = item.toTensor();
      results.push_back(
          LazyTensor::make(std::make_shared<LazyStorage>(LazyStorage::State::Stale),
                           storage_around({nullptr, stream_.device()}, model.nbytes()),
                           Layout::dense(model.scalar_type(), model.sizes(), model.strides())));
      column.cells.emplace_back(results.back(), /*is_held=*/false);
    }
    columns_.push_back(std::move(column));
    return columns_.size() - 1;
  }

  // An ordinary tensor of a cell. A result gets its memory here.
  const Tensor& tensor_of(int column, size_t row) {
    Cell& cell = columns_[column].cells[row];
    if (cell.tensor.defined()) return cell.tensor;
    const Tensor& model = columns_[0].cells[row].tensor;
    cell.tensor = allocate(model.sizes(), model.strides(), model.scalar_type(), model.device());
    if (const auto storage = cell.storage.lock()) {
      storage->set_data_ptr_noswap(cell.tensor.storage().set_data_ptr({}));
      cell.tensor = Layout::of(cell.tensor).on(c10::Storage(storage));
    }
    return cell.tensor;
  }

  // Rows that have the same numbers share their launches.
  void launch(Program& program, const FusionGroup& group) {
    c10::SmallVector<int, kMaxOperands> slots;
    for (const auto* side : {&group.outputs, &group.inputs}) {
      for (const Access& access : *side) {
        const auto has_it = [&](const Column& x) { return x.memory.get() == access.node; };
        slots.push_back(std::find_if(columns_.begin(), columns_.end(), has_it) - columns_.begin());
      }
    }
    c10::SmallVector<std::pair<size_t, const uint64_t*>, 4> varying;
    for (const Call& call : calls_) {
      const Number* const number = std::get<Pointwise>(call.node->step->formula).last_number();
      for (size_t i = 0; !call.row_numbers.empty() && i < group.numbers.size(); ++i) {
        if (group.numbers[i].source == number) varying.emplace_back(i, call.row_numbers.data());
      }
    }
    std::map<Numbers, std::vector<size_t>> alike;
    Numbers numbers = group.number_bits();
    for (size_t row = 0; row < columns_[0].cells.size(); ++row) {
      for (const auto& [slot, of_rows] : varying) numbers[slot] = of_rows[row];
      alike[numbers].push_back(row);
    }
    // With a rate for each parameter, torch's kernels take fewer launches.
    if (alike.size() > 2 * calls_.size()) return run_unfused(Log::Left::Reason::Declined);
    totals.count_kernel(group.bytes());
    const auto profiled = python::profile("fuse", {});
    for (const auto& [own_numbers, rows] : alike) {
      launch_list(
          DType::Float64, group.outputs.size(), slots.size(), rows.size(),
          [&, &rows = rows](size_t i, int k) -> const Tensor& {
            return tensor_of(slots[k], rows[i]);
          },
          [&, &own = own_numbers](const Plan& plan) {
            program.launch(plan, own, stream_.device());
          });
    }
  }

  void launch_and_compare(Program& program, const FusionGroup& group) {
    const auto stored = [&] {
      std::vector<Tensor> all;
      for (const Column& column : columns_) {
        for (const Cell& cell : column.cells) {
          if (column.is_stored && cell.tensor.defined()) all.push_back(cell.tensor);
        }
      }
      return all;
    };
    Nodes steps;
    for (const Call& call : calls_) steps.push_back(call.node);
    compare_runs(
        stored(), [&] { return launch(program, group), stored(); },
        [&] { return run_unfused(std::nullopt), stored(); }, steps);
  }

  void run_unfused(std::optional<Log::Left::Reason> reason) {
    for (const Call& call : calls_) {
      const Step& step = *call.node->step;
      torch::jit::Stack stack(step.invocation->arguments.begin(), step.invocation->arguments.end());
      for (size_t i = 0; i < call.columns.size(); ++i) {
        c10::List<Tensor> list;
        for (const Cell& cell : columns_[call.columns[i]].cells) list.push_back(cell.tensor);
        stack[step.operands[i].argument] = list;
      }
      totals.count_fallback(step);
      if (log && reason) log->left.push_back({name_of(step.invocation->op), *reason});
      step.invocation->target >= 0 ? write_unfused(*step.invocation, stack, columns_[call.target])
                                   : make_unfused(*step.invocation, stack, columns_[call.target]);
      release_after(call);
    }
  }

  // Frees the results that the program has dropped, once no later call reads them.
  void release_after(const Call& call) {
    for (const int column : call.columns) {
      const auto reads = [&](const Call& later) {
        return std::count(later.columns.begin(), later.columns.end(), column);
      };
      const Call* const end = calls_.data() + calls_.size();
      if (column == 0 || std::any_of(&call + 1, end, reads)) continue;
      for (Cell& cell : columns_[column].cells) {
        if (cell.storage.expired()) cell.tensor.reset();
      }
    }
  }

  // The versions were counted when the call was recorded, and torch's kernel counts them again.
  static void write_unfused(const Invocation& call, torch::jit::Stack& stack, Column& column) {
    c10::List<Tensor> aliases;
    for (const Cell& cell : column.cells)
      aliases.push_back(Layout::of(cell.tensor).on(cell.tensor.storage()));
    stack[call.target] = aliases;
    call.op.callBoxed(stack);
  }

  static void make_unfused(const Invocation& call, torch::jit::Stack& stack, Column& column) {
    call.op.callBoxed(stack);
    for (size_t row = 0; row < column.cells.size(); ++row) {
      Cell& cell = column.cells[row];
      cell.tensor = stack[0].toListRef()[row].toTensor();
      const auto storage = cell.storage.lock();
      if (!storage) continue;
      storage->set_data_ptr_noswap(cell.tensor.storage().set_data_ptr({}));
      cell.tensor = Layout::of(cell.tensor).on(c10::Storage(storage));
    }
  }

  c10::Stream stream_;
  int64_t numel_ = 0;
  std::vector<Column> columns_;
  std::vector<Call> calls_;
};

Lists::Lists() = default;
Lists::~Lists() = default;

std::optional<std::vector<Tensor>> Lists::record(ListCall call, Claim claim) {
  const Arguments first = call.lists[0].second;
  const c10::Stream stream = current_stream(first[0].toTensor().device());
  const auto takes_call = [&](const std::unique_ptr<Table>& table) {
    return std::any_of(call.lists.begin(), call.lists.end(),
                       [&](const auto& list) { return table->takes(list.second, stream); });
  };
  Table* table = nullptr;
  for (auto other = tables_.begin(); other != tables_.end();) {
    if (!takes_call(*other)) {
      ++other;
    } else if (!table) {
      table = other++->get();
    } else {
      table->absorb(std::move(**other));
      other = tables_.erase(other);
    }
  }

  // The lists that are new to the table. One that the call names twice counts once.
  std::vector<const Tensor*> added;
  for (auto list = call.lists.begin(); list != call.lists.end(); ++list) {
    const auto is_same = [&](const auto& earlier) {
      return std::equal(list->second.begin(), list->second.end(), earlier.second.begin(),
                        [](auto& a, auto& b) { return a.toTensor().is_same(b.toTensor()); });
    };
    if ((table && table->find(list->second) >= 0) || std::any_of(call.lists.begin(), list, is_same))
      continue;
    for (const c10::IValue& item : list->second) added.push_back(&item.toTensor());
  }
  if (!added.empty()) {
    claim(added);
    if (table && is_empty()) return record(std::move(call), claim);  // The table has had to run.
    if (!are_apart(added)) return std::nullopt;
  }

  if (!table) table = tables_.emplace_back(std::make_unique<Table>(first, stream)).get();
  std::stable_partition(tables_.begin(), tables_.end(), [&](auto& x) { return x.get() != table; });
  c10::SmallVector<int, 3> columns;
  for (const auto& [argument, list] : call.lists) {
    const int column = table->find(list);
    columns.push_back(column >= 0 ? column : table->add_column(list));
  }
  std::vector<Tensor> results = table->add_call(std::move(call), std::move(columns));
  for (const Tensor* tensor : added) storages_.insert(storage_impl_of(*tensor));
  for (const Tensor& tensor : results) storages_.insert(storage_impl_of(tensor));
  return results;
}

void Lists::run(size_t kept) {
  std::vector<std::unique_ptr<Table>> due(std::make_move_iterator(tables_.begin()),
                                          std::make_move_iterator(tables_.end() - kept));
  tables_.erase(tables_.begin(), tables_.end() - kept);
  if (kept == 0) storages_.clear();
  for (size_t i = 0; kept > 0 && i < due.size(); ++i) due[i]->erase_storages_from(storages_);
  for (std::unique_ptr<Table>& table : due) std::exchange(table, nullptr)->run();
}

}  // namespace add2::fuse
