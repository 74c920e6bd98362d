// The steps around PagedAttention's flash attention, which takes the packed tokens as a batch of chunks.
//
// A chunk has `chunk_tokens` slots for tokens of one sequence. A sequence's tokens end with its last chunk, so only its
// first has empty slots. registry/kv_cache/paged.py fills these structs.
#include "base/packed_tokens.cuh"
#include "kv_cache/new_rows.cuh"

struct Packing {
  PackedTokens packed;
  Divisor chunk_tokens;
  Size spare_chunks;  // for each sequence: 1 unless all fill their chunks

  DEVICE int first_chunk(int sequence) const {
    int chunks = min(i64(max(*packed.starts(sequence), 0)), packed.tokens());
    chunk_tokens.split(chunks);
    return chunks + sequence * spare_chunks();
  }
};

struct PageTable {
  StridedRows<i32, 1> table, past_lengths;  // by sequence
  StridedRows<i32, 1> slots;  // optional: by token, the row among all pages' that takes it, or -1
  Size pages, room;           // the rows of one sequence's pages are its room
  Divisor page_rows;
  Size left;  // how far back a query sees
};

// What the later launches need of each chunk.
struct Chunks {
  Pointer<i64> lengths;  // the keys up to its last token, or 0
  Pointer<i32> sequences;
  Size count;
};

// Transforms Q into its chunks, and K and V into their pages.
template <class T, int THREADS>
__global__ void __launch_bounds__(THREADS, 4)
    append_paged(const __grid_constant__ NewRows<T> rows, const __grid_constant__ Packing packing, const __grid_constant__ PageTable paging,
                 Chunks chunks, ErrorWord bad_length, ErrorWord bad_page) {
  const int slots = packing.chunk_tokens.size(), chunk_threads = slots * rows.heads.size() * rows.row_tasks.size();
  const int thread = blockIdx.x * THREADS + threadIdx.x, threads = chunks.count() * chunk_threads;
  if (thread >= threads) return;
  int chunk = thread;
  const int task = rows.row_tasks.split(chunk);
  int head = rows.heads.split(chunk);
  const int slot = packing.chunk_tokens.split(chunk), own = thread - chunk * chunk_threads;

  wait_for_predecessors();
  const PackedTokens& packed = packing.packed;
#pragma unroll 1
  for (i64 sequence = thread; sequence < packed.sequences(); sequence += threads)
    if (!packed.is_valid(sequence)) packed.bad_starts.raise();
  const int sequence = packed.search(chunk, [&](int n) { return packing.first_chunk(n) <= chunk; });
  const int start = *packed.starts(sequence), past = *paging.past_lengths(sequence);
  int count = packed.count(sequence);
  if (count && (past < 0 || i64(past) + count > paging.room())) bad_length.raise(), count = 0;
  int whole_chunks = max(count - 1, 0);
  const int in_first_chunk = packing.chunk_tokens.split(whole_chunks) + 1, number = chunk - packing.first_chunk(sequence);
  const int end = count > 0 && number >= 0 && number <= whole_chunks ? in_first_chunk + number * slots : 0;
  const int local = end - slots + slot, token = local < 0 ? -1 : start + local;
  if (own == 0) chunks.lengths()[chunk] = end ? past + end : 0, chunks.sequences()[chunk] = sequence;

  const i32* page_numbers = paging.table(sequence);
  if (end) {
    int first_page = max(past + max(end - slots, 0) - paging.left(), 0LL), last_page = past + end - 1;
    paging.page_rows.split(first_page), paging.page_rows.split(last_page);
#pragma unroll 1
    for (i64 page = first_page + own; page <= last_page; page += chunk_threads)
      if (u32(page_numbers[page]) >= u32(paging.pages())) bad_page.raise();
  }

  const int part = rows.part_of(head);
  const RowCopy<T>& copy = rows.copies[part];
  T* target = copy.target(chunk, head, slot);
  if (token < 0) {
    if (part == Q) rows.clear(task, target);
    return;
  }
  if (part != Q) {
    int page = paging.slots ? *paging.slots(token) : past + local;
    if (page == -1) return;
    if (page < 0) return bad_page.raise();
    const int row = paging.page_rows.split(page);
    if (!paging.slots) page = page_numbers[page];
    if (u32(page) >= u32(paging.pages())) return bad_page.raise();
    target = copy.target(page, head, row);
  }
  rows.write(part, task, target, copy.source(0, head, token), past + local);
}

// Takes each token's result from its slot.
template <class T, int THREADS>
__global__ void __launch_bounds__(THREADS, 4)
    pack_tokens(StridedRows<T, 1> packed, StridedRows<T, 1> by_slot, const __grid_constant__ Packing packing, Size width, Divisor row_vectors) {
  constexpr int N = vector_length<T>;
  int token = blockIdx.x * THREADS + threadIdx.x;
  const int column = row_vectors.split(token) * N, valid = width() - column;
  if (token >= packing.packed.tokens()) return;
  wait_for_predecessors();
  const int sequence = packing.packed.sequence_of(token), slots = packing.chunk_tokens.size();
  if (sequence < 0) return store_some(packed(token) + column, valid, Vector<T, N>{});
  int before_last = packing.packed.count(sequence) - 1;
  const int empty_slots = slots - 1 - packing.chunk_tokens.split(before_last);
  const int slot = packing.first_chunk(sequence) * slots + empty_slots + token - *packing.packed.starts(sequence);
  store_some(packed(token) + column, valid, load_or_zero<N>(by_slot(slot) + column, valid));
}
