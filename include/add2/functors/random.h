// torch's random numbers on a GPU, each computed alone from its position in the tensor.
//
// torch launches a grid of T threads. Call k of thread t is Philox4x32-10, with the seed as its key
// and (offset / 4 + k, t) as its counter, and gives four words. Which of them an element gets
// follows from its position. So a kernel of any shape can draw it, and a backward pass can draw it
// again.
#pragma once

#include "add2/arithmetic.h"
#include "add2/device/index_map.h"
#include "add2/functor.h"

namespace add2 {

// What a call has reserved from a generator. Each of the functors below is given these five.
struct RandomStream {
  // In a CUDA graph, the first two are the addresses of values that each replay writes, and the
  // third is the call's offset within the graph. Otherwise the third is negative.
  int64_t seed, offset, graph_offset;
  int64_t threads, by_threads;  // T, and a cuda::Divisor of it.

  ADD2_FN RandomStream resolved() const {
    if (graph_offset < 0) return *this;
    const auto at = [](int64_t address) { return *reinterpret_cast<const int64_t*>(address); };
    return {at(seed), at(offset) + graph_offset, -1, threads, by_threads};
  }

  // Resolves one among a program's numbers beforehand. With the branch gone from each draw, the
  // compiler can share a draw among neighbouring elements.
  static ADD2_FN void resolve(uint64_t* numbers) {
    const RandomStream own =
        RandomStream{int64_t(numbers[0]), int64_t(numbers[1]), int64_t(numbers[2])}.resolved();
    numbers[0] = own.seed, numbers[1] = own.offset, numbers[2] = -1;
  }

  // The words of the item that thread `item % T` takes in round `item / T`. A round makes
  // `calls_per_round` calls, of which this is number `call`.
  ADD2_FN Array<uint32_t, 4> words(uint32_t item, uint32_t calls_per_round, uint32_t call) const {
    const uint32_t round = round_of(item);
    return draw(item - round * uint32_t(threads), round * calls_per_round + call);
  }

  // torch's grid-stride kernels use the four words of a call in four rounds. Returns which of them
  // belongs to that position.
  ADD2_FN uint32_t strided_words(uint32_t position, Array<uint32_t, 4>& words) const {
    const uint32_t round = round_of(position);
    words = draw(position - round * uint32_t(threads), round / 4);
    return round % 4;
  }

  ADD2_FN float strided_uniform(uint32_t position) const {
    Array<uint32_t, 4> words;
    const uint32_t lane = strided_words(position, words);
    return uniform(pick(words, lane));
  }

  // In (0, 1].
  static ADD2_FN float uniform(uint32_t word) { return std::fma(float(word), 0x1p-32f, 0x1p-33f); }

  // How many words have a uniform() below a probability. Comparing words spares their conversion.
  static ADD2_FN uint32_t words_below(float probability) {
    uint32_t count = 0;
    for (uint32_t step = 1u << 31; step > 0; step /= 2)
      count += uniform(count + step - 1) < probability ? step : 0;
    return count;
  }

  // Indexing registers by a run-time value would spill them.
  static ADD2_FN uint32_t pick(const Array<uint32_t, 4>& words, uint32_t lane) {
    return lane & 2 ? (lane & 1 ? words[3] : words[2]) : (lane & 1 ? words[1] : words[0]);
  }

 private:
  ADD2_FN uint32_t round_of(uint32_t item) const {
    return bit_cast<cuda::Divisor>(by_threads).quotient(item);
  }

  ADD2_FN Array<uint32_t, 4> draw(uint32_t thread, uint32_t call) const {
    const RandomStream own = resolved();
    const uint64_t key = own.seed, counter = uint64_t(own.offset) / 4 + call;
    Array<uint32_t, 4> x{uint32_t(counter), uint32_t(counter >> 32), thread, 0};
    ADD2_UNROLL
    for (uint32_t round = 0; round < 10; ++round) {
      const uint64_t low = uint64_t{x[0]} * 0xD2511F53, high = uint64_t{x[2]} * 0xCD9E8D57;
      x = {uint32_t(high >> 32) ^ x[1] ^ (uint32_t(key) + round * 0x9E3779B9), uint32_t(high),
           uint32_t(low >> 32) ^ x[3] ^ (uint32_t(key >> 32) + round * 0xBB67AE85), uint32_t(low)};
    }
    return x;
  }
};

// Dropout's mask. A thread of torch's takes `Vector` consecutive elements in each round.
// It keeps an element whose word is below `bound`, which comes from RandomStream::words_below().
template <int Vector>
struct DropoutMask : Functor<7> {
  template <class... Stream>
  ADD2_FN bool operator()(uint32_t position, uint32_t bound, Stream... reserved) const {
    const RandomStream stream{reserved...};
    Array<uint32_t, 4> words;
    uint32_t lane = position % Vector % 4;
    if constexpr (Vector == 1) {
      lane = stream.strided_words(position, words);
    } else {
      words = stream.words(position / Vector, ceil_div(Vector, 4), position % Vector / 4);
    }
    return RandomStream::pick(words, lane) < bound;
  }
};

// A dropped element can be -0 or NaN, as in torch.
struct Dropped : Functor<3> {
  template <class T>
  ADD2_FN T operator()(T x, bool keeps, T scale) const {
    return rounded_product(rounded_product(x, T(keeps)), scale);
  }
};

struct Bernoulli : Functor<7> {
  template <class... Stream>
  ADD2_FN float operator()(uint32_t position, float probability, Stream... reserved) const {
    return RandomStream{reserved...}.strided_uniform(position) < probability;
  }
};

// A value that rounds to the upper bound becomes the lower one. All three numbers are Ts.
template <class T>
struct UniformBetween : Functor<9> {
  template <class... Stream>
  ADD2_FN float operator()(uint32_t position, float low, float high, float range,
                           Stream... reserved) const {
    const float drawn = RandomStream{reserved...}.strided_uniform(position);
    const float value = cast<float>(cast<T>(std::fma(drawn, range, low)));
    return value == high ? low : value;
  }
};

// Two words are a pair of Box and Muller's, as in cuRAND, whose sine and cosine are the fast ones.
struct Normal : Functor<8> {
  template <class... Stream>
  ADD2_FN float operator()(uint32_t position, float mean, float deviation,
                           Stream... reserved) const {
    constexpr float kStep = 0x1p-32f * 6.2831855f;
    Array<uint32_t, 4> words;
    const uint32_t lane = RandomStream{reserved...}.strided_words(position, words);
    const float radius =
        std::sqrt(-2 * std::log(RandomStream::uniform(lane & 2 ? words[2] : words[0])));
    const float angle = std::fma(float(lane & 2 ? words[3] : words[1]), kStep, kStep / 2);
#ifdef __CUDA_ARCH__
    const float side = lane & 1 ? __cosf(angle) : __sinf(angle);
#else
    const float side = lane & 1 ? std::cos(angle) : std::sin(angle);
#endif
    return std::fma(rounded_product(side, radius), deviation, mean);
  }
};

}  // namespace add2
