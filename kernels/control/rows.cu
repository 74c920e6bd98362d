// Copies the row that the current iteration reads of a scanned input, or writes of a scan output.
#include "base/views.cuh"
#include "base/words.cuh"

// All counts are in words. A tensor that is the same in each iteration has a stride of 0.
template <int MaxRank>
struct Rows {
  Pointer<u8> data;
  Layout<MaxRank> row;
  i64 first;  // the distance of `data` from the lowest word, since strides may be negative but no offset
  i64 stride;

  DEVICE u8* lowest(i64 word_bytes) const { return data() - first * word_bytes; }
};

// A thread takes WORDS words, a block's width apart.
template <int THREADS, int WORDS, class Index, int MaxRank>
__global__ void __launch_bounds__(THREADS) copy_row(const __grid_constant__ Rows<MaxRank> target,
                                                    const __grid_constant__ Rows<MaxRank> source, Pointer<i64> iteration,
                                                    i64 words, i64 word_bytes) {
  wait_for_predecessors();
  const i64 row = *iteration();
  const Index target_row = target.first + row * target.stride, source_row = source.first + row * source.stride;
  Index to[WORDS], from[WORDS];
#pragma unroll
  for (int w = 0; w < WORDS; ++w) {
    const Index position = (Index(blockIdx.x) * WORDS + w) * THREADS + threadIdx.x;
    const bool exists = position < words;
    to[w] = exists ? target_row + target.row.template locate<Index>(position) : NOWHERE;
    from[w] = exists ? source_row + source.row.template locate<Index>(position) : NOWHERE;
  }
  copy_words(word_bytes, target.lowest(word_bytes), source.lowest(word_bytes), to, from);
}
