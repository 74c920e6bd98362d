// One time step of an RNN, a GRU or an LSTM, for every direction and every sequence of the batch.
//
// A block takes UNITS hidden units of ROWS sequences. First each warp multiplies one unit's rows of R, one for each
// gate, with the hidden states. Then one thread for each unit and sequence applies the gates.
#include "elementwise/activations.cuh"
#include "reduction/block_reduce.cuh"
#include "base/strided_rows.cuh"

// A GRU that resets before its GEMM needs every unit's reset gate first, so its step is two launches.
enum Cell { RNN, LSTM, GRU, GRU_GATES, GRU_CANDIDATE };

struct Activation {
  // In the order of _ACTIVATIONS in registry/recurrent/recurrent.py.
  enum { SIGMOID, TANH, RELU, AFFINE, LEAKY_RELU, THRESHOLDED_RELU, SCALED_TANH, HARD_SIGMOID, ELU, SOFTSIGN, SOFTPLUS };

  int kind;
  float alpha, beta;
  float clip;  // infinite if there is none

  template <class F>
  DEVICE F operator()(F x) const {
    x = Clip()(x, F(-clip), F(clip));
    switch (kind) {
      case SIGMOID: return Sigmoid()(x);
      case TANH:
      case SCALED_TANH: return alpha * tanh(beta * x);
      case RELU: return Relu()(x);
      case AFFINE: return alpha * x + beta;
      case LEAKY_RELU: return LeakyRelu{alpha}(x);
      case THRESHOLDED_RELU: return x >= alpha ? x : F(0);  // unlike the op of that name, not strict
      case HARD_SIGMOID: return HardSigmoid{alpha, beta}(x);
      case ELU: return Elu{alpha}(x);
      case SOFTSIGN: return Softsign()(x);
      default: return Softplus()(x);
    }
  }
};

// For 8-bit weights. The projection is then X's levels times W's, and R multiplies the state as floats.
template <class Weight>
struct Quantisation {
  Pointer<float> x_scale;
  StridedRows<float, 2> w_scales, r_scales;  // [direction, gate * hidden]
  StridedRows<Weight, 2> r_zeros;
};

// What all steps share.
template <class T, class Weight>
struct Layer {
  static constexpr bool IS_QUANTISED = !is_same<T, Weight>;

  StridedRows<Choose<IS_QUANTISED, i32, T>, 3> projected;  // X times W: [time, sequence, direction, gate * hidden]
  StridedRows<Weight, 2> r;                                // [direction, gate * hidden, hidden]
  Quantisation<Weight> quantisation;
  StridedRows<T, 1> bias, peepholes;
  StridedRows<i32, 1> lengths;
  StridedRows<T, 3> y;  // [time, direction, sequence, hidden]
  Size steps, batch, hidden;
  Size first_reversed;  // directions from this one on run backwards
  Size couples_input_and_forget;
  Divisor unit_tiles, row_tiles;
  ErrorWord bad_length;
  struct {
    Activation f, g, h;
  } activations[2];
};

// [direction, sequence, hidden] each. GRU_GATES leaves the reset state in `h` and the update gate in `c`.
template <class T>
struct State {
  StridedRows<T, 2> h, c;
};

// A reduce-scatter: adds up COUNT values across a warp with about as many shuffles. Each round halves the values
// that a lane keeps. The total of value i arrives in the lanes from i * 32 / COUNT on.
template <int COUNT, int DISTANCE = 16, class F>
DEVICE F reduce_scatter(F* values) {
  if constexpr (COUNT == 1) {
    return warp_reduce(values[0], 2 * DISTANCE, Add());
  } else {
    const bool upper = threadIdx.x & DISTANCE;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
      const F low = values[i], high = values[i + COUNT / 2];
      values[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, DISTANCE);
    }
    return reduce_scatter<COUNT / 2, DISTANCE / 2>(values);
  }
}

// `factor` is what R multiplies, and is `before` except in GRU_CANDIDATE. Only the last step writes `last`.
// In a loop's body, the step is `first_step` plus `steps_per_iteration` for each iteration so far.
template <class T, class Weight, Cell CELL, int UNITS, int ROWS>
__global__ void __launch_bounds__(32 * UNITS, sizeof(T) == 8 ? 1 : 2)
    recurrent_step(const __grid_constant__ Layer<T, Weight> layer, i64 first_step, Pointer<i64> iteration,
                   i64 steps_per_iteration, State<Compute<T>> factor, State<Compute<T>> before,
                   State<Compute<T>> after, State<T> last) {
  using F = Compute<T>;
  constexpr bool IS_QUANTISED = Layer<T, Weight>::IS_QUANTISED;
  constexpr int N = vector_length<F>;
  constexpr int ALL_GATES = CELL == RNN ? 1 : CELL == LSTM ? 4 : 3;
  constexpr int FIRST_GATE = CELL == GRU_CANDIDATE ? 2 : 0;
  constexpr int GATES = CELL == GRU_GATES ? 2 : ALL_GATES - FIRST_GATE;
  constexpr int SUMS = (GATES == 3 ? 4 : GATES) * ROWS;
  __shared__ F products[UNITS][SUMS + 4];  // padded, so that the threads at the gates read different banks

  const int hidden = layer.hidden();
  int direction = blockIdx.x;
  const int first_unit = layer.unit_tiles.split(direction) * UNITS;
  const i64 first_row = i64(layer.row_tiles.split(direction)) * ROWS;
  const int rows = min(layer.batch() - first_row, i64(ROWS));

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int k_end = first_unit + warp < hidden ? hidden : 0;
  wait_for_predecessors();
  const auto find_step = [&] { return first_step + (steps_per_iteration ? *iteration() * steps_per_iteration : 0); };
  if (first_step && find_step() >= layer.steps()) return;  // a plan for several lengths has launches to spare
  F sums[SUMS] = {}, zeros[GATES] = {};
  if constexpr (IS_QUANTISED) {
#pragma unroll
    for (i64 gate = 0; gate < GATES; ++gate)
      if (k_end) zeros[gate] = *layer.quantisation.r_zeros(direction, (FIRST_GATE + gate) * hidden + first_unit + warp);
  }
#pragma unroll 1
  for (int k = lane * N; k < k_end; k += 32 * N) {
    Vector<Weight, N> weights[GATES];
    Vector<F, N> states[ROWS];
#pragma unroll
    for (i64 gate = 0; gate < GATES; ++gate)
      weights[gate] = load_or_zero<N>(layer.r(direction, (FIRST_GATE + gate) * hidden + first_unit + warp) + k, k_end - k);
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      states[row] = row < rows && factor.h ? load_or_zero<N>(factor.h(direction, first_row + row) + k, k_end - k)
                                           : splat<N>(F(0));
#pragma unroll
    for (int i = 0; i < GATES * ROWS; ++i)
#pragma unroll
      for (int j = 0; j < N; ++j) sums[i] += (convert<F>(weights[i / ROWS].at[j]) - zeros[i / ROWS]) * states[i % ROWS].at[j];
  }
  const F total = reduce_scatter<SUMS>(sums);
  if (lane % (32 / SUMS) == 0) products[warp][lane / (32 / SUMS)] = total;
  __syncthreads();

  const int unit = first_unit + threadIdx.x % UNITS;
  if (unit >= hidden || threadIdx.x / UNITS >= rows) return;
  const i64 row = first_row + threadIdx.x / UNITS;
  const i64 step = find_step();  // again, since the product has no register to keep it in
  const i64 time = direction >= layer.first_reversed() ? layer.steps() - 1 - step : step;
  const i64 length = layer.lengths ? *layer.lengths(row) : layer.steps();
  if (length < 0 || length > layer.steps()) layer.bad_length.raise();
  const bool exists = step < layer.steps(), is_active = exists && time < length;

  const auto element = [&](const auto& vectors, int gate) {
    return vectors ? widen(vectors(direction)[i64(gate) * hidden + unit]) : F(0);
  };
  const auto from_input = [&](int gate) {
    const i64 column = i64(gate) * hidden + unit;
    F product = convert<F>(layer.projected(time, row, direction)[column]);
    if constexpr (IS_QUANTISED) product *= *layer.quantisation.x_scale() * *layer.quantisation.w_scales(direction, column);
    return product + element(layer.bias, gate);
  };
  const auto from_state = [&](int gate) {
    F product = products[threadIdx.x % UNITS][(gate - FIRST_GATE) * ROWS + threadIdx.x / UNITS];
    if constexpr (IS_QUANTISED) product *= *layer.quantisation.r_scales(direction, i64(gate) * hidden + unit);
    return product + element(layer.bias, ALL_GATES + gate);
  };
  const auto from_both = [&](int gate) { return from_input(gate) + from_state(gate); };

  // Beyond its length a sequence only carries its state along.
  F h = before.h ? before.h(direction, row)[unit] : F(0);
  F c = CELL == LSTM && before.c ? before.c(direction, row)[unit] : F(0);
  if (is_active) {
    const Activation &f = layer.activations[direction].f, &g = layer.activations[direction].g;
    if constexpr (CELL == RNN) {
      h = f(from_both(0));
    } else if constexpr (CELL == LSTM) {
      const auto gate = [&](int index) {
        return f(from_both(index) + (layer.peepholes ? element(layer.peepholes, index) * c : F(0)));
      };
      const F input = gate(0), forget = layer.couples_input_and_forget() ? 1 - input : gate(2);
      c = forget * c + input * g(from_both(3));
      h = gate(1) * layer.activations[direction].h(c);
    } else if constexpr (CELL == GRU_GATES) {
      c = f(from_both(0));
      h *= f(from_both(1));
    } else {
      const F kept = CELL == GRU ? f(from_both(0)) : factor.c(direction, row)[unit];
      const F reset = CELL == GRU ? f(from_both(1)) : F(1);
      h = (1 - kept) * g(from_input(2) + reset * from_state(2)) + kept * h;
    }
  }

  if (after.h) after.h(direction, row)[unit] = h;
  if (after.c) after.c(direction, row)[unit] = c;
  if (CELL != GRU_GATES && layer.y && exists) layer.y(time, direction, row)[unit] = convert<T>(is_active ? h : F(0));
  if (step + 1 < layer.steps()) return;
  if (last.h) last.h(direction, row)[unit] = convert<T>(length ? h : F(0));
  if (last.c) last.c(direction, row)[unit] = convert<T>(length ? c : F(0));
}
