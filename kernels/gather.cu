// out[outer, k, word] = data[outer, indices[k], word], in the widest words that the rows allow.
#include "views.cuh"

template <int WORD_BYTES, class Position, int THREADS, int WORDS, class Index>
__global__ void __launch_bounds__(THREADS)
    gather(Pointer<Word<WORD_BYTES>> out, Pointer<Word<WORD_BYTES>> data, Pointer<Position> indices, Size count,
           Divisor row_words, Divisor index_count, Size rows, ErrorWord error) {
  const Index first = Index(blockIdx.x) * THREADS * WORDS + threadIdx.x;
  Word<WORD_BYTES> words[WORDS] = {};
  bool is_out_of_range = false;
#pragma unroll
  for (int w = 0; w < WORDS; ++w) {
    Index outer = first + w * THREADS;
    if (outer >= Index(count())) break;
    const Index word = row_words.split(outer);
    i64 row = indices()[index_count.split(outer)];
    if (row < 0) row += rows();
    if (u64(row) < u64(rows())) words[w] = data()[(outer * Index(rows()) + Index(row)) * Index(row_words.size()) + word];
    else is_out_of_range = true;
  }
#pragma unroll
  for (int w = 0; w < WORDS; ++w)
    if (first + w * THREADS < Index(count())) out()[first + w * THREADS] = words[w];
  if (is_out_of_range) error.raise();
}
