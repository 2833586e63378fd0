// The backward pass of layer_norm and rms_norm, where the weights want gradients too. No step can
// be a sum down the columns, so one kernel of its own makes all the results at once.
#pragma once

#include "add2/device/chains.h"
#include "decomposition.h"

namespace add2::fuse {

class NormGradients : public Decomposition {
 public:
  using Decomposition::Decomposition;

  // native_layer_norm_backward(grad, input, normalized_shape, mean, rstd, weight, bias, wanted)
  bool layer_norm() { return any_norm(/*centres=*/true); }

  // _fused_rms_norm_backward(grad, input, normalized_shape, rstd, weight, wanted)
  bool rms_norm() { return any_norm(/*centres=*/false); }

  // The two kernels. The build puts the common ones in the wheel.
  static CompiledKernel& one_pass(at::ScalarType dtype, int length, bool centres) {
    const auto [width, threads, packs, sure] = shape_of(dtype, length);
    return kernel(kHeader, "norm_gradients", dtype, {centres, length, width, threads, packs, sure});
  }

  static CompiledKernel& pairing_off(at::ScalarType dtype) {
    return kernel(kHeader, "pair_off_chains", dtype);
  }

 private:
  using Chains = cuda::Chains;

  static constexpr const char* kHeader = "norm_gradients.h";
  static constexpr int kGrad = 0, kInput = 1, kShape = 2, kMean = 3;  // rms_norm's "mean" is rstd.

  bool any_norm(bool centres) {
    const c10::List<bool> wanted = arguments_.back().toBoolList();
    const bool wants_bias = centres && wanted[2];
    const Tensor& x = tensor(kInput);
    const int inverse = kMean + centres, weight = inverse + 1;
    if (!wanted[0] || !wanted[1] || !x.is_cuda() || is_small(x) || x.numel() >= INT32_MAX / 2 ||
        !is_weight(weight, x, /*dim=*/-1) || (wants_bias && !is_weight(weight + 1, x, /*dim=*/-1)))
      return false;
    const int64_t length = x.size(-1), rows = x.numel() / length;
    if (arguments_[kShape].toDimVector() != at::DimVector{length} || length % 4 ||
        length < cuda::kShortestRow || length > cuda::kLongestRow || rows < Chains::kFewestRows)
      return false;
    const auto is_like_rows = [&](const Tensor& given) {
      return is_recordable(given) && given.device() == x.device() && given.dtype() == x.dtype() &&
             given.sizes() == x.sizes() &&
             (!given.is_contiguous() || is_aligned(given, cuda::kPackBytes));
    };
    const auto is_statistic = [&](const Tensor& given) {
      return is_dense_float(given) && given.device() == x.device() &&
             given.scalar_type() == at::kFloat && given.numel() == rows;
    };
    if (!is_like_rows(x) || !is_like_rows(tensor(kGrad)) ||
        !is_aligned(tensor(weight), cuda::kPackBytes) || !is_statistic(tensor(kMean)) ||
        !is_statistic(tensor(inverse)))
      return false;

    // The fewest rows that are added up in the same way: by few chains, or by many with one tile
    // each, or with more.
    const Chains chains = Chains::of(rows, length, processors_of(x.device()));
    const int64_t fewest =
        chains.count == Chains::kFew ? Chains::kFewestRows
        : chains.count == chains.tiles
            ? Chains::kManyRows
            : std::max<int64_t>(Chains::kManyRows, (chains.count << chains.tile_bits) + 1);
    const auto run = [&](Arguments arguments) { return gradients(arguments, centres, wants_bias); };
    const auto probe = [&] { return telling_arguments(fewest, centres); };
    return run_if_trusted({length, fewest, wants_bias}, run, probe);
  }

  // A block waits for its columns between two rows, and so takes as many packs as it can hold.
  static cuda::RowShape shape_of(at::ScalarType dtype, int64_t length) {
    const int packed = cuda::kPackBytes / c10::elementSize(dtype);
    return cuda::row_shape(length, length % packed ? 4 : packed, /*streams=*/1, /*reduces=*/true);
  }

  static int processors_of([[maybe_unused]] at::Device device) {
    int count = 0;
#ifdef ADD2_WITH_CUDA
    cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device.index());
#endif
    return count;
  }

  // Another order changes hardly any 16-bit result. So here the terms of each row and each column
  // cancel, and what comes out is the rounding errors alone. The first element of a row shows those
  // of its sums.
  torch::jit::Stack telling_arguments(int64_t fewest_rows, bool centres) const {
    constexpr int64_t kDrawn = 301;
    const Tensor& x = tensor(kInput);
    const int64_t length = x.size(-1), turns = ceil_div(fewest_rows, 2 * kDrawn);
    const auto drawn = [&](int64_t columns, at::ScalarType dtype, int which) {
      return probe_values({kDrawn, columns}, dtype, which, /*has_edges=*/false).to(x.device());
    };
    const auto mirrored = [&](int which, int sign) {
      const Tensor values = drawn(length, x.scalar_type(), which);
      values.select(1, 0).zero_(), values.select(1, -1).zero_();
      return values.add(values.flip(1), sign);
    };
    const Tensor grad = mirrored(0, -1);
    torch::jit::Stack stack = arguments_.vec();
    stack[kGrad] = at::cat({grad, -grad}).repeat({turns, 1});
    stack[kInput] = mirrored(1, 1).repeat({2 * turns, 1});
    for (int i = kMean; i <= kMean + centres; ++i)
      stack[i] = drawn(1, at::kFloat, i).repeat({2 * turns, 1});
    stack[kMean + centres + 1] = mirrored(2, 1)[0];
    return stack;
  }

  static Results gradients(Arguments arguments, bool centres, bool wants_bias) {
    const auto given = [&](int i) -> const Tensor& { return arguments[i].toTensor(); };
    const auto dense = [&](int i) { return recorded([&] { return given(i).contiguous(); }); };
    const Tensor grad = dense(kGrad), x = dense(kInput);
    const int inverse = kMean + centres;
    const TensorRefs inputs{&grad, &x, &given(kMean), &given(inverse), &given(inverse + 1)};
    Tape::get().flush_for(inputs, {});

    const at::Device device = x.device();
    const at::ScalarType dtype = x.scalar_type();
    const uint32_t length = x.size(-1), rows = x.numel() / length;
    const Tensor result = allocate(x.sizes(), {}, dtype, device);
    cuda::RowwiseArguments<6> operands{length, /*parts=*/1, rows};
    const uint32_t row_strides[] = {length, length, length, 1, 1, 0};
    for (int k = 0; k < 6; ++k) {
      const void* const data = (k ? *inputs[k - 1] : result).const_data_ptr();
      operands.operand[k] = {static_cast<char*>(const_cast<void*>(data)), {row_strides[k]}};
    }

    const int threads = shape_of(dtype, length).block_threads(), processors = processors_of(device);
    const Chains chains = Chains::of(rows, length, processors);
    const auto crew = cuda::Crew::of(chains, length, x.element_size(), threads, processors);
    // Up to 2.14, torch rounds the sums of many chains before it adds them.
    const bool are_few = chains.count == Chains::kFew, rounds = !are_few && ADD2_TORCH <= 214;
    const Tensor sums =
        allocate({1 + centres, chains.count, length}, {}, rounds ? dtype : at::kFloat, device);
    one_pass(dtype, length, centres)
        .start(device, {chains.count * crew.blocks, threads}, operands, chains, crew,
               sums.data_ptr(), rounds);

    const auto total = [&](int i) {
      return are_few ? allocate({length}, {}, dtype, device) : sums[i].sum(0).to(dtype);
    };
    const Tensor of_weight = total(0), of_bias = wants_bias ? total(1) : Tensor();
    if (are_few)
      pairing_off(dtype).start(device, {ceil_div(2 * length, 64), 64}, of_weight.data_ptr(),
                               wants_bias ? of_bias.data_ptr() : nullptr, sums.data_ptr(), length);
    return centres ? Results{result, of_weight, of_bias} : Results{result, of_weight};
  }
};

}  // namespace add2::fuse
