// Gated DeltaNet as one recurrence. A task takes one key head of one sequence through all of its rows, so that the
// matrices stay in the core's cache. Every row does the same arithmetic wherever its chunk begins, which gives equal
// bits.
#include <algorithm>
#include <cmath>

#include "simd/functions.h"

namespace MIRADA_ISA {
namespace {

constexpr int64_t kRun = 32;                      // rows that are convolved before a strip of a matrix takes them in
constexpr int kStripVecs = kLanes == 16 ? 4 : 2;  // a strip's columns: three sums for each must fit the registers
constexpr float kUnitLengthEps = 1e-6f;

// Some columns of a matrix, whose lines are `stride` apart.
struct Strip {
  float* data;
  int64_t stride;
};

// One row, as a value head sees it.
struct Token {
  const float *query, *key, *value;
  float decay, strength;
  float* kept;  // the head's matrix in the slot that keeps the state after this row, or null
  float* out;
};

// Takes `count` tokens through a strip of Vecs vectors from `column` on, or, unless Whole, through the columns left.
// A token's pass also recalls what the next token's key finds, so the strip is read and written once for each.
// It ends in the last token's slot, or else in `spare`. Meanwhile as much memory is fetched from `ahead` on.
template <int Vecs, bool Whole>
void recur(const DeltaNet& net, Strip from, Strip spare, int64_t column, const Token* tokens, int64_t count,
           const float* ahead) {
  const int64_t lines = net.key_dim, left = Whole ? kLanes : net.value_dim - column;
  Vec recalled[Vecs] = {};
  for (int64_t i = 0; i < lines; ++i) {
    const Vec key = splat(tokens[0].key[i]);
#pragma GCC unroll 4
    for (int v = 0; v < Vecs; ++v)
      recalled[v] = multiply_add(key, load(from.data + i * from.stride + v * kLanes, left), recalled[v]);
  }
  for (int64_t t = 0; t < count; ++t) {
    const Token token = tokens[t];
    const float* next_key = tokens[std::min(t + 1, count - 1)].key;
    const Strip to = token.kept ? Strip{token.kept + column, net.value_dim} : spare;
    const Vec decay = splat(token.decay);
    Vec correction[Vecs], read[Vecs] = {};
#pragma GCC unroll 4
    for (int v = 0; v < Vecs; ++v) {
      correction[v] = (load(token.value + column + v * kLanes, left) - recalled[v] * decay) * token.strength;
      recalled[v] = Vec{};
    }
    for (int64_t i = 0; i < lines; ++i) {
      const Vec key = splat(token.key[i]), query = splat(token.query[i]), next = splat(next_key[i]);
      if (ahead) prefetch(ahead + i * Vecs * kLanes, Vecs * kLanes);
#pragma GCC unroll 4
      for (int v = 0; v < Vecs; ++v) {
        const Vec cell = multiply_add(key, correction[v], load(from.data + i * from.stride + v * kLanes, left) * decay);
        store(to.data + i * to.stride + v * kLanes, cell, left);
        read[v] = multiply_add(query, cell, read[v]);
        recalled[v] = multiply_add(next, cell, recalled[v]);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < Vecs; ++v) store(token.out + column + v * kLanes, read[v], left);
    from = to;
    ahead = nullptr;
  }
}

float sum_of_squares(const float* x, int64_t count) {
  Vec squares{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec v = load(x + i, count - i);
    squares = multiply_add(v, v, squares);
  }
  return sum_of(squares);
}

void set_length(float* x, int64_t count, float length) {
  const float scale = length / std::sqrt(sum_of_squares(x, count) + kUnitLengthEps);
  for (int64_t i = 0; i < count; i += kLanes) store(x + i, load(x + i, count - i) * scale, count - i);
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// One key head with its value heads. Its `width_` channels are the query, the key and those values, side by side.
class KeyHead {
 public:
  KeyHead(const DeltaNet& net, const DeltaInputs& inputs, const States& states, Rows<float> out, int64_t head,
          float* memory)
      : net_(net),
        inputs_(inputs),
        states_(states),
        out_(out),
        group_(net.value_heads / net.key_heads),
        first_head_(head * group_),
        width_(width_of(net)),
        matrices_(memory),
        raw_(matrices_ + group_ * matrix_room(net)),
        convolved_(raw_ + (net.taps - 1 + kRun) * width_),
        parts_{
            {head * net.key_dim, 0, net.key_dim},
            {(net.key_heads + head) * net.key_dim, net.key_dim, net.key_dim},
            {2 * net.key_heads * net.key_dim + first_head_ * net.value_dim, 2 * net.key_dim, group_ * net.value_dim}} {}

  static int64_t memory_for(const DeltaNet& net) {
    const int64_t matrices = net.value_heads / net.key_heads * matrix_room(net);
    return round_up(matrices + (net.taps - 1 + 2 * kRun) * width_of(net), 16);
  }

  // Goes on from the state in slot `source`, or from zeros.
  void run(int64_t begin, int64_t end, int32_t source) {
    const int64_t earlier = net_.taps - 1;
    if (source < 0) std::fill(matrices_, raw_ + earlier * width_, 0.f);
    for (int64_t i = 0; source >= 0 && i < earlier; ++i) gather(kept_input(source, i), raw_ + i * width_);
    for (int64_t first = begin; first < end; first += kRun) {
      const int64_t count = std::min(kRun, end - first);
      convolve(first, count);
      for (int64_t member = 0; member < group_; ++member) run_value_head(member, first, count, source);
      source = states_.targets[first + count - 1];
      std::memmove(raw_, raw_ + count * width_, earlier * width_ * sizeof(float));
    }
  }

 private:
  // A run of channels: where it is among all heads' and among this one's.
  struct Part {
    int64_t outer, inner, count;
  };

  static int64_t width_of(const DeltaNet& net) {
    return 2 * net.key_dim + net.value_heads / net.key_heads * net.value_dim;
  }
  static int64_t matrix_room(const DeltaNet& net) { return net.key_dim * round_up(net.value_dim, kLanes); }

  float* kept_matrix(int32_t slot, int64_t head) const {
    return slot < 0 ? nullptr : states_.slots[slot] + head * net_.key_dim * net_.value_dim;
  }
  float* kept_input(int32_t slot, int64_t index) const {
    return kept_matrix(slot, net_.value_heads) + index * net_.channels();
  }

  void gather(const float* row, float* to) const {
    for (const Part& part : parts_) std::copy_n(row + part.outer, part.count, to + part.inner);
  }

  // Fills `convolved_`, and keeps the convolution's inputs for the rows that have a slot.
  void convolve(int64_t first, int64_t count) {
    const int64_t taps = net_.taps, channels = net_.channels();
    for (int64_t row = 0; row < count; ++row) gather(inputs_.qkv[first + row], raw_ + (taps - 1 + row) * width_);
    for (int64_t row = 0; row < count; ++row) {
      const float* window = raw_ + row * width_;
      float* to = convolved_ + row * width_;
      const int32_t target = states_.targets[first + row];
      for (const Part& part : parts_) {
        for (int64_t i = 0; i < part.count; i += kLanes) {
          const int64_t left = part.count - i;
          const Vec sum =
              convolved(window + part.inner + i, width_, net_.convolution + part.outer + i, channels, taps, left);
          store(to + part.inner + i, activate(Activation::silu, sum), left);
        }
        for (int64_t tap = 1; target >= 0 && tap < taps; ++tap)
          std::copy_n(window + tap * width_ + part.inner, part.count, kept_input(target, tap - 1) + part.outer);
      }
      set_length(to, net_.key_dim, 1.f / std::sqrt(float(net_.key_dim)));
      set_length(to + net_.key_dim, net_.key_dim, 1.f);
    }
  }

  // The matrix is in slot `source`, or with none in `matrices_`, where each strip is contiguous.
  void run_value_head(int64_t member, int64_t first, int64_t count, int32_t source) {
    const int64_t head = first_head_ + member, lines = net_.key_dim, dim = net_.value_dim;
    Token tokens[kRun];
    for (int64_t t = 0; t < count; ++t) {
      const int64_t row = first + t;
      const float* own = convolved_ + t * width_;
      tokens[t] = {own,
                   own + lines,
                   own + 2 * lines + member * dim,
                   std::exp(-net_.decay_rates[head] * softplus(inputs_.step[row][head] + net_.step_bias[head])),
                   1.f / (1.f + std::exp(-inputs_.beta[row][head])),
                   kept_matrix(states_.targets[row], head),
                   out_[row] + head * dim};
      prefetch(inputs_.gate[row] + head * dim, dim);
    }
    float* kept = kept_matrix(source, head);
    for (int64_t column = 0; column < dim;) {
      const bool wide = dim - column >= kStripVecs * kLanes;
      const Strip spare{matrices_ + member * matrix_room(net_) + column * lines, wide ? kStripVecs * kLanes : kLanes};
      const Strip from = kept ? Strip{kept + column, dim} : spare;
      // A decoding step waits for memory, and the next head's matrix is most likely this thread's next task.
      const float* ahead = kept ? kept + (dim + column) * lines : nullptr;
      (wide ? recur<kStripVecs, true> : recur<1, false>)(net_, from, spare, column, tokens, count, ahead);
      column += spare.stride;
    }
    for (int64_t t = 0; t < count; ++t) gated_norm(tokens[t].out, inputs_.gate[first + t] + head * dim);
  }

  void gated_norm(float* x, const float* gate) const {
    const int64_t dim = net_.value_dim;
    const float scale = 1.f / std::sqrt(sum_of_squares(x, dim) / dim + net_.eps);
    for (int64_t i = 0; i < dim; i += kLanes) {
      const Vec normed = load(x + i, dim - i) * scale * load(net_.norm + i, dim - i);
      store(x + i, normed * activate(Activation::silu, load(gate + i, dim - i)), dim - i);
    }
  }

  const DeltaNet& net_;
  const DeltaInputs& inputs_;
  const States& states_;
  const Rows<float> out_;
  const int64_t group_, first_head_, width_;
  float* const matrices_;
  float* const raw_;        // [taps - 1 + kRun, width_]: the convolution's inputs
  float* const convolved_;  // [kRun, width_]
  const Part parts_[3];
};

}  // namespace

void gated_delta_net(Pool& pool, const DeltaNet& net, const DeltaInputs& inputs, const States& states,
                     Rows<float> out) {
  const int32_t* starts = states.starts;
  const int64_t sequences = states.sources.count;
  require(starts[0] == 0 && starts[sequences] <= out.count && std::is_sorted(starts, starts + sequences + 1),
          "gated_delta_net: starts must rise from 0, within the rows");
  for (int64_t s = 0; s < sequences; ++s)
    require(starts[s] == starts[s + 1] || states.sources[s][0] < states.slots.count, "gated_delta_net: no such slot");
  for (int64_t row = 0; row < starts[sequences]; ++row)
    require(states.targets[row] < states.slots.count, "gated_delta_net: no such slot");
  for (int64_t row = starts[sequences]; row < out.count; ++row) std::fill_n(out[row], out.width, 0.f);

  // Threads share out runs of tasks. With a prompt among the sequences, those runs must each hold a part of it.
  const bool by_sequence = starts[sequences] <= 8 * sequences;
  const int64_t room = KeyHead::memory_for(net);
  float* memory = pool.work.take<float>(pool.threads() * room);
  pool.run(sequences * net.key_heads, 1, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t task = begin; task < end && !pool.skipping; ++task) {
      const int64_t s = by_sequence ? task / net.key_heads : task % sequences;
      const int64_t head = by_sequence ? task % net.key_heads : task / sequences;
      if (starts[s] < starts[s + 1])
        KeyHead(net, inputs, states, out, head, memory + thread * room)
            .run(starts[s], starts[s + 1], states.sources[s][0]);
    }
  });
}

}  // namespace MIRADA_ISA
