// What the flash attention kernels share: their rows, the keys that each sees, and the way from a sum to a weight.
// registry/attention/problem.py fills these structs.
#pragma once
#include "base/strided_rows.cuh"

struct QueryRow {
  int batch, head, query, exists;
};

// A mask or a bias, indexed as [batch, head, query, key]. Keys past the last repeat it, which also broadcasts.
struct ScorePlane {
  Address address;
  Size strides[3], last_key;

  template <class T>
  DEVICE const T* row(const QueryRow& r) const {
    return global_pointer<T>(address()) + (r.batch * strides[0]() + r.head * strides[1]() + r.query * strides[2]());
  }
};

// Names the operand whose plane is planes[POSITION].
template <int POSITION, class T>
struct ScoreOperand {
  static constexpr int BYTES = sizeof(T);

  static DEVICE Compute<T> load(const ScorePlane* planes, const QueryRow& row, int key) {
    return widen(planes[POSITION].template row<T>(row)[min(key, int(planes[POSITION].last_key()))]);
  }

  // RUNS runs of RUN keys, PITCH keys apart. They stay packed, since unpacking would wait for the loads.
  template <int RUNS, int RUN, int PITCH>
  struct Fetched {
    using Packed = Vector<u32, RUN * sizeof(T) / 4>;
    Packed runs[RUNS];
    i64 address;

    DEVICE void set_row(const ScorePlane* planes, const QueryRow& row) {
      address = reinterpret_cast<i64>(planes[POSITION].template row<T>(row));
      asm volatile("" : "+l"(address));  // or it is computed again for each tile
    }

    DEVICE bool load_if_aligned(int key, int last) {
      const T* p = global_pointer<const T>(address);
      if (key + (RUNS - 1) * PITCH + RUN - 1 > last || !is_aligned<RUN>(p)) return false;
#pragma unroll
      for (int run = 0; run < RUNS; ++run)
        runs[run] = load_aligned<sizeof(Packed) / 4>(reinterpret_cast<const u32*>(p + key + run * PITCH));
      return true;
    }

    DEVICE void load(const ScorePlane* planes, int key) {
      const int last = planes[POSITION].last_key();
      if (load_if_aligned(key, last)) return;
      const T* p = global_pointer<const T>(address);
      Vector<T, RUNS * RUN> singles;
#pragma unroll
      for (int n = 0; n < RUNS * RUN; ++n) singles.at[n] = p[min(key + n / RUN * PITCH + n % RUN, last)];
      memcpy(runs, &singles, sizeof(runs));
    }

    DEVICE Compute<T> at(int n) const {
      Vector<T, RUN> run;
      memcpy(&run, &runs[n / RUN], sizeof(run));
      return widen(run.at[n % RUN]);
    }

    // Whether all its elements have the same bits.
    DEVICE bool is_uniform() const {
      const u32* words = runs[0].at;
      u32 differing = sizeof(T) < 4 ? words[0] ^ __funnelshift_l(words[0], words[0], 8 * sizeof(T)) : 0;
#pragma unroll
      for (int n = 0; n < sizeof(runs) / 4; ++n)
        differing |= runs[n / (sizeof(Packed) / 4)].at[n % (sizeof(Packed) / 4)] ^ words[n % ((sizeof(T) + 3) / 4)];
      return differing == 0;
    }
  };

  // One key of HEADS neighbouring heads.
  template <int HEADS>
  struct Across {
    const T* first;
    i64 pitch;
    int last;
    T loaded[HEADS];

    DEVICE void set_row(const ScorePlane* planes, const QueryRow& row) {
      const ScorePlane& plane = planes[POSITION];
      first = plane.template row<T>(row), pitch = plane.strides[1](), last = plane.last_key();
    }

    DEVICE Compute<T> at(int head) const { return widen(loaded[head]); }

    DEVICE void load(const ScorePlane*, int key) {
      i64 address = reinterpret_cast<i64>(first + min(key, last));
#pragma unroll
      for (int head = 0; head < HEADS; ++head) {
        loaded[head] = *global_pointer<const T>(address);
        address += pitch * sizeof(T);
        asm volatile("" : "+l"(address));  // or each head keeps an offset of its own in the registers
      }
    }
  };
};

// What becomes of a row whose softmax is not defined.
enum class Undefined {
  IS_NAN,          // as in Softmax
  ZERO_IF_MASKED,  // as in Attention: a row of -inf gives zeros, and a NaN spreads
  HAS_NO_WEIGHT,   // as in Where(IsNaN(p), 0, p): the weights are zeros, which still multiply V
};

// A score is op(sum, operands...).
template <class Op, Undefined UNDEFINED_ROW, class... Operands>
struct ScoreRule {
  static constexpr Undefined UNDEFINED = UNDEFINED_ROW;
  static constexpr bool IS_PAGED = false;
  static constexpr int OPERAND_BYTES = (Operands::BYTES + ... + 0);

  ScorePlane planes[sizeof...(Operands) ? sizeof...(Operands) : 1];
  Op op;

  template <class F>
  DEVICE F score(F sum, const QueryRow& row, int key) const {
    return op(sum, Operands::load(planes, row, key)...);
  }

  // All the masks and biases in registers, each held by one of the Loaders.
  template <class... Loaders>
  struct Loaded : Loaders... {
    DEVICE void set_row(const ScoreRule& rule, const QueryRow& row) { (static_cast<Loaders*>(this)->set_row(rule.planes, row), ...); }
    DEVICE void load(const ScoreRule& rule, int key) { (static_cast<Loaders*>(this)->load(rule.planes, key), ...); }
    DEVICE void finish() { (static_cast<Loaders*>(this)->finish(), ...); }
    template <class Visit> DEVICE void each(Visit visit) { (visit(*static_cast<Loaders*>(this)), ...); }
    DEVICE bool is_uniform() const { return (static_cast<const Loaders*>(this)->is_uniform() && ...); }

    DEVICE float score(const ScoreRule& rule, float sum, int n) const {
      return rule.op(sum, static_cast<const Loaders*>(this)->at(n)...);
    }
  };

  template <int RUNS, int RUN, int PITCH>
  using Fetched = Loaded<typename Operands::template Fetched<RUNS, RUN, PITCH>...>;
  template <int HEADS>
  using Across = Loaded<typename Operands::template Across<HEADS>...>;
  template <template <int, class> class Loader, int KEYS>
  using LoadedBy = Loaded<Loader<KEYS, Operands>...>;
};

// For K and V that are indexed as [page, head, row].
template <class Rule>
struct Paged : Rule {
  static constexpr bool IS_PAGED = true;
};

struct Pages {
  StridedRows<i32, 1> sequences;  // for each index of the batch, its row of the table
  StridedRows<i32, 1> table;
  Size count;
  Divisor rows;  // of a page
};

// Unlike Mul, it may fuse with the addition of a mask.
struct Scale {
  template <class F> DEVICE F operator()(F a, F b) const { return a * b; }
};

// Attention's mask replaces a score that it hides, so that a NaN there does no harm.
struct AddBias {
  template <class F> DEVICE F operator()(F score, F bias) const { return bias == lowest<F>() ? bias : score + bias; }
};

// Tensors are indexed as [batch, head, position].
template <class T, class Rule>
struct Scoring {
  StridedRows<T, 3> q, k;
  StridedRows<i64, 1> unpadded_lengths;
  Size queries, keys, head_size;
  Size mask_length;  // keys beyond it are masked
  Size past_length;  // with unpadded_lengths, the least that they may imply
  Size left, right;  // how far from its own position a query sees
  Divisor group, key_heads, row_tiles;
  ErrorWord bad_length;
  StridedRows<T, 1> sinks;  // optional: by head, the score of one more key, whose value is zero
  Pages pages;
  Rule rule;
};

// The query heads that share a key head are interleaved into one matrix, so that they share each load of K and V.
// A block takes ROWS rows of that matrix.
template <class T, class Rule, int ROWS>
struct RowBlock {
  const Scoring<T, Rule>& scoring;
  int batch, key_head, first_row, rows;
  int offset;    // the position of query 0 among the keys
  int last_key;  // the last that is not padding
  const i32* page_numbers;

  // If it `is_early`, it waits for the launches before only if it must read what they may have written.
  DEVICE RowBlock(const Scoring<T, Rule>& scoring, int block, bool is_early = false) : scoring(scoring) {
    // Under a causal mask the last rows have the most work, so they start first.
    first_row = (int(scoring.row_tiles.size()) - 1 - scoring.row_tiles.split(block)) * ROWS;
    key_head = scoring.key_heads.split(block);
    batch = block;
    rows = min(int(scoring.queries() * scoring.group.size()) - first_row, ROWS);
    if constexpr (Rule::IS_PAGED) {
      if (is_early) wait_for_predecessors();
      page_numbers = scoring.pages.table(*scoring.pages.sequences(batch));
    }
    i64 length = scoring.keys();
    if (scoring.unpadded_lengths) {
      if (is_early && !Rule::IS_PAGED) wait_for_predecessors();
      length = *scoring.unpadded_lengths(batch);
      if (u64(length) > u64(scoring.keys())) scoring.bad_length.raise(), length = 0;
    }
    offset = max(scoring.unpadded_lengths ? length - scoring.queries() : 0, scoring.past_length());
    last_key = min(length, scoring.mask_length()) - 1;
  }

  // One that does not exist has the coordinates of the last, so it may be read.
  DEVICE QueryRow row(int index) const {
    int query = first_row + min(index, rows - 1);
    const int member = scoring.group.split(query);
    return {batch, key_head * int(scoring.group.size()) + member, query, index < rows};
  }

  DEVICE int first_visible(const QueryRow& row) const { return max(offset + row.query - int(scoring.left()), 0); }
  DEVICE int last_visible(const QueryRow& row) const { return min(offset + row.query + int(scoring.right()), last_key); }

  // A key's row of K or V. `exists` is cleared if it has no page, as may happen before a window.
  template <class U>
  DEVICE const U* key_row(const StridedRows<U, 3>& source, int key, bool& exists) const {
    if constexpr (Rule::IS_PAGED) {
      const int row = scoring.pages.rows.split(key), page = exists ? page_numbers[key] : 0;
      exists &= u32(page) < u32(scoring.pages.count());
      return source(page, key_head, row);
    } else {
      return source(batch, key_head, key);
    }
  }

  struct Keys {
    int begin, end;
  };

  // Tiles of keys that no row of the block sees are skipped, and the splits share the others.
  template <int TILE>
  DEVICE Keys keys_of(int split, const Divisor& splits) const {
    const int first_seen = first_visible(row(0)) / TILE * TILE, end_seen = last_visible(row(ROWS - 1)) + 1;
    int share = (max(end_seen - first_seen, 0) + TILE - 1) / TILE + int(splits.size()) - 1;
    splits.split(share);
    const int begin = first_seen + split * share * TILE;
    return {begin, min(begin + share * TILE, end_seen)};
  }
};

// Indexed as [split, batch, head, query].
template <class F>
struct Partials {
  StridedRows<F, 4> sums;        // of the weighted values; given if the keys are split among blocks
  StridedRows<F, 4> statistics;  // the largest score and the total weight; given if a later launch needs them
};

// What is subtracted from a row's scores. While all are -inf their weights must be 0, and -inf - -inf is NaN.
template <class F>
DEVICE F level(F row_max) {
  return row_max == lowest<F>() ? F(0) : row_max;
}

template <class F>
DEVICE F weight(F score, F row_max) {
  return exp(score - level(row_max));
}

// A weight as it multiplies V. The row's total keeps the NaN that this may drop.
template <Undefined UNDEFINED, class F>
DEVICE F applied(F weight) {
  return UNDEFINED == Undefined::HAS_NO_WEIGHT ? fmax(weight, F(0)) : weight;
}

template <Undefined UNDEFINED, class F, int N>
DEVICE Vector<F, N> normalised(Vector<F, N> sums, F total) {
  const F scale = UNDEFINED == Undefined::HAS_NO_WEIGHT && !(total > 0) ? F(0) : 1 / total;
#pragma unroll
  for (F& sum : sums.at) sum = UNDEFINED == Undefined::ZERO_IF_MASKED && total == 0 ? F(0) : sum * scale;
  return sums;
}
