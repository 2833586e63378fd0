// The calls that have been recorded and not yet run, and the rules for when they are.
//
// Work waits only on memory whose use add2 is sure to hear of:
//
//   a LazyTensor with no other alias        every access is heard        reads and writes may wait
//   other memory from torch's allocator     a WriteGuard hears writes    reads may wait
//   borrowed, exported or shared memory     nothing is heard             nothing waits
#pragma once

#include <deque>

#include "../exec/executor.h"
#include "../exec/kernel_cache.h"
#include "lists.h"
#include "recompute.h"

namespace add2::fuse {

using TensorRefs = c10::SmallVector<const Tensor*, 8>;

// All threads share one tape, since a tensor may pass between them. Each function needs a Locked.
class Tape {
 public:
  static Tape& get() {
    static Tape& only = *new Tape;  // Never destroyed: it holds Python objects.
    return only;
  }

  // This one needs no lock.
  static bool is_idle() { return Node::alive.load(std::memory_order_relaxed) == 0; }

  // While `foreach` records one item for many, nothing may run. See capture/batches.h.
  static inline thread_local bool is_rehearsing = false;
  static void check_may_run() {
    TORCH_CHECK(!is_rehearsing, "add2.fuse: a rehearsal runs nothing");
  }

  Executor executor;
  Lists lists;

  // Each with the position of its argument.
  using Tensors = c10::SmallVector<std::pair<int, const Tensor*>, 4>;

  // Returns what the call returns. `target` is null unless the call writes. With `holds_writes`, no
  // pending write is made early just to save time. The caller then asks must_run_at_once().
  Tensor record(std::unique_ptr<Step> step, const Tensors& operands, const Tensor* target,
                bool holds_writes);

  // Whether the calls that were recorded since the last time read or write memory that no guard
  // protects, or write memory that other code could read unheard.
  bool must_run_at_once(c10::function_ref<bool()> runs_only_operators);

  // The next four are the parts of record(), for an operator that becomes several steps.

  // Computes the operands that a new step could not read lazily.
  // With `makes_writes`, the step will follow no write.
  void prepare(const Tensors& operands, c10::Stream stream, bool makes_writes = false);

  Operand read(const Tensor& tensor, int argument);

  NodePointer add(std::unique_ptr<Step> step);

  Tensor make_lazy(const NodePointer& node);

  // The node of a tensor whose values are asked for.
  static NodePointer to_compute(const LazyTensor& tensor);

  // Computes the roots, and makes every pending write.
  void run(Nodes roots);

  // The same, with the lazy ones among some tensors.
  void compute(c10::ArrayRef<Tensor> tensors, Nodes roots = {});

  // All but the tables that were used last.
  void run_lists(size_t kept = 0) {
    if (lists.tables() > kept) launching([&] { lists.run(kept); });
  }

  // Set while torch runs steps, which enable() must not hand back to us.
  static inline thread_local bool is_running = false;

  // Runs the pending work that matters to an operator which reads and writes these tensors.
  void flush_for(const TensorRefs& read, const TensorRefs& written);

  // A guard has heard of a write.
  void flush_for_write(Node& memory, c10::StorageImpl& storage);

  // Brings a tensor's memory up to date.
  void update(const LazyTensor& lazy);

  // For code of which there is no telling what it touches.
  void materialize_all() {
    materialize_where([](LazyStorage&) { return true; });
  }

  // A CUDA graph is about to be replayed, which writes without asking, or its capture is about to
  // begin or end. Nothing may wait across that, not even a tensor that autograd has saved.
  void flush_for_graph();

  void compute_saved();

  // A call is over. If it has made a graph, what only autograd holds may be left for the backward
  // pass to compute again. Needs the GIL.
  void finish(const void* caller, bool has_made_graph);

  // The pending writes that no later write replaces.
  Nodes last_writes() const;

  // Discards the pending writes of a call.
  void drop_writes(const void* caller);

 private:
  // Past this many steps in a row a kernel is split, so that compiling takes time in proportion.
  static constexpr int kMaxDepth = 64;
  // Planning takes time that is quadratic in the steps behind a result, however they are arranged.
  static constexpr int kMaxSize = 256;
  static constexpr size_t kMaxWaiting = 32, kMaxWrites = 16;

  // ---- Recording

  NodePointer memory_of(const Tensor& tensor);

  static bool has_too_many_steps(const NodePointer& node);

  // Whether a step broadcasts a pending write, as stochastic depth does with its mask. The two
  // could not share a kernel, and no step that follows a write can be stored apart from it.
  bool broadcasts_write(const Tensors& operands, const Step& step);

  // Each access to a memory is compared with all of its pending writes.
  bool has_many_writes(const Tensor& target);

  void prepare_target(const Tensor& target, const Step& step);

  // Whether each pending write either lies apart from a view, or holds all of the view's values.
  bool can_follow(const Tensor& tensor, c10::Stream stream, bool replaces);

  void overwrite(const Tensor& target, const NodePointer& node);

  // ---- Running

  // Work from outside a graph's capture must not be launched into it, nor the reverse.
  static bool may_launch_now(LazyStorage& lazy_storage);

  // Why a lazy tensor can no longer be computed; null if it can.
  static const char* failure_of(const LazyStorage& lazy_storage);

  // Null unless the lazy tensor is still alive, has yet to be computed, and can be.
  static std::shared_ptr<LazyStorage> if_pending(const std::weak_ptr<LazyStorage>& weak);

  // The lazy tensors that would see a change to a node's memory.
  static void add_readers(Node& changed, Nodes& found);

  void add_readers(c10::StorageImpl& storage, Nodes& found);

  // A write to memory that no tensor has any longer need not be made. It becomes an ordinary step,
  // as if the program had not asked for it in place.
  void forgo_unseen_writes();

  static void launching(c10::function_ref<void()> body);

  void materialize_where(c10::function_ref<bool(LazyStorage&)> is_due);

  // ---- Deciding what may go on waiting. See recompute.h.

  // The waiting lazy tensors that cost more memory than they spare.
  Nodes review();

  // Adds to `costly` those of the next few provisional tensors whose inputs the program has
  // dropped.
  void review_provisional(NodeSet& costly);

  // Lets a lazy tensor outlive its call. The guards of its inputs stay in place until it is
  // computed.
  void save(const NodePointer& node);

  // A lazy tensor starts among the waiting, which review() looks at before each operator that torch
  // runs. Once reviewed, it rests until its call ends. The saved ones have outlived their call.
  std::vector<std::weak_ptr<LazyStorage>> waiting_, resting_, saved_;
  // A queue of those resting and saved tensors that are worth deferring only while the program
  // holds their inputs. A few of them are looked at again in each review.
  std::deque<std::weak_ptr<LazyStorage>> provisional_;
  Nodes writes_;                      // In order, with those that a later one replaces.
  bool has_write_with_gaps_ = false;  // Among those, if there are any.
  int64_t recorded_ = 0;
  bool has_unguarded_access_ = false, has_visible_write_ = false;
};

}  // namespace add2::fuse
