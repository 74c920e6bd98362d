// Adds up what each token's experts made of it. A thread takes a vector of one token.
#include "experts/results.cuh"

template <class T, int THREADS>
__global__ void __launch_bounds__(THREADS, 2)
    mix_experts(const __grid_constant__ Mixture<T> mixture, const __grid_constant__ Parts<T> parts, Divisor vectors_in_row) {
  i64 token = i64(blockIdx.x) * THREADS + threadIdx.x;
  const i32 column = vectors_in_row.split(token) * vector_length<T>;
  wait_for_predecessors();
  mixture.mix(parts, token, column);
}
