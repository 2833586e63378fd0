#include "probes.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "add2/torch/device.h"

namespace add2 {
namespace {

// A fixed stream of random bits.
uint64_t scrambled(uint64_t x) {
  for (int round = 0; round < 3; ++round) x = (x + 1) * 0x9E3779B97F4A7C15, x ^= x >> 29;
  return x;
}

// Of either sign, from 2^-6 to 8, with all its bits in use.
double ordinary_value(uint64_t bits) {
  return bit_cast<double>(bits << 63 | ((bits >> 1 & 255) % 9 + 1023 - 6) << 52 | bits >> 12);
}

}  // namespace

at::Tensor probe_values(at::IntArrayRef sizes, at::ScalarType dtype, int which, bool has_edges) {
  constexpr int kEdges = 48;
  constexpr double kNamed[] = {1,       0,        1 + 0x1p-8, 1 + 0x1p-11 + 0x1p-30,
                               0x1p-24, 0x1p-133, 1e-30,      0.5,
                               65504,   3e38,     INFINITY,   NAN};
  const bool are_floats = c10::isFloatingType(dtype);
  at::Tensor values = allocate(sizes, {}, are_floats ? at::kDouble : at::kLong, at::kCPU);
  void* const data = values.data_ptr();
  for (int64_t i = 0, count = values.numel(); i < count; ++i) {
    const uint64_t bits = scrambled(i << 16 | which);
    const int edge = ((which % 2 ? i / kEdges : i) + which / 2 * 7) % kEdges, size = edge / 2;
    if (!are_floats) {
      static_cast<int64_t*>(data)[i] = dtype == at::kBool ? bits & 1 : int64_t(bits) >> (bits & 63);
    } else if (i >= kEdges * kEdges || !has_edges) {
      static_cast<double*>(data)[i] = ordinary_value(bits);
    } else {
      const double magnitude = size < 12 ? kNamed[size] : std::exp(0.9 * size - 16.3);
      static_cast<double*>(data)[i] = edge % 2 ? -magnitude : magnitude;
    }
  }
  return values.to(dtype);
}

at::Tensor spread_values(at::IntArrayRef sizes, const at::Tensor& model, int which) {
  constexpr int64_t kPeriod = 16381;  // A prime, so that no two rows or columns are alike.
  const at::Tensor values = allocate({kPeriod}, {}, at::kDouble, at::kCPU);
  for (int64_t i = 0; i < kPeriod; ++i) {
    const uint64_t bits = scrambled(i << 16 | which);
    values.data_ptr<double>()[i] = std::ldexp(ordinary_value(bits), -int(scrambled(bits) % 12));
  }
  const int64_t count = c10::multiply_integers(sizes);
  const at::Tensor period = values.to(model.scalar_type()).to(model.device());
  return period.repeat({ceil_div(count, kPeriod)}).narrow(0, 0, count).view(sizes);
}

at::Tensor cancelling_values(at::IntArrayRef sizes, const at::Tensor& model, int which,
                             at::IntArrayRef dims) {
  const at::Tensor values = spread_values(sizes, model, which);
  return values.sub_(values.flip(dims));
}

c10::ArrayRef<Probe> probes() {
  static const Probe kAll[] = {
      {{8192}, {1}, {1}},
      {{40, 250}, {250, 1}, {253, 1}},
      {{128, 128}, {1, 128}, {128, 1}},
      {{249, 251}, {1, 249}, {251, 1}},
      // Beside 8-byte elements, only rows this long of a mask go through tiles.
      {{32, 320}, {1, 32}, {320, 1}},
      {{33, 321}, {1, 33}, {321, 1}},
      {{3, 4096}, {1, 3}, {4096, 1}},
      {{3, 3, 3, 3, 3, 3, 12}, {1, 3, 9, 27, 81, 243, 729}, {2916, 972, 324, 108, 36, 12, 1}},
  };
  return kAll;
}

at::Tensor probe_operand(const Probe& probe, bool is_output, at::ScalarType dtype,
                         at::Device device, int which) {
  return allocate(probe.sizes, is_output ? probe.output_strides : probe.input_strides, dtype,
                  device)
      .copy_(probe_values(probe.sizes, dtype, which));
}

}  // namespace add2
