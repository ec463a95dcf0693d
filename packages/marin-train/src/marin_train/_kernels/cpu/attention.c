// Causal attention inside segments. Arrays are [batch, seq, heads, head_dim]; seq and head_dim are multiples of LANES.
//
// A task is one row's key head. Its queries go LANES at a time, one in each lane, against all the keys up to them.

#include "call.h"
#include "vector.h"

// out[i] += the sum over j of a[i * down + j * across] * b[j * b_stride], for LANES values of i.
INLINE void multiply_add(Vector *out, const float *a, long down, long across, const Vector *b, long b_stride, long n) {
  for (long j = 0; j < n; j++, a += across, b += b_stride) EACH_LANE(i) out[i] += a[i * down] * *b;
}

// From LANES rows of `size` entries to `size` vectors, with a row in each lane.
INLINE void to_lanes(Vector *lanes, const float *rows, long stride, long size, float scale) {
  for (long d = 0; d < size; d++) {
    Vector column;
    EACH_LANE(i) column[i] = rows[i * stride + d];
    lanes[d] = column * scale;
  }
}

// LANES rows, each the sum over the first `count` keys of its lane's weight times `table`'s row.
INLINE void mix_rows(float *rows, long stride, const Vector *weights, long count, const Vector *table, long size,
                     Vector scale) {
  for (long d = 0; d < size / LANES; d++) {
    Vector sums[LANES] = {0};
    multiply_add(sums, (float *)weights, 1, LANES, table + d, size / LANES, count);
    EACH_LANE(i) ((Vector *)(rows + i * stride))[d] = sums[i] * scale[i];
  }
}

// The reverse: each of LANES rows of `table` gains the sum over the lanes of its weight times that lane's row.
INLINE void add_rows(Vector *table, const Vector *weights, const float *rows, long stride, long size) {
  for (long d = 0; d < size / LANES; d++) {
    Vector sums[LANES];
    EACH_LANE(i) sums[i] = table[i * size / LANES + d];
    multiply_add(sums, (float *)weights, LANES, 1, (Vector *)rows + d, stride / LANES, LANES);
    EACH_LANE(i) table[i * size / LANES + d] = sums[i];
  }
}

// The scores of LANES keys from `key` on, for the queries from `query` on. A key that is not seen has -inf.
INLINE void score(Vector *scores, const Vector *keys, const Vector *queries, long size, const int *segments, int key,
                  int query) {
  const Integers own = *(Integers *)(segments + query), position = (Integers){0, 1, 2, 3, 4, 5, 6, 7} + query;
  EACH_LANE(i) scores[i] = all(0);
  multiply_add(scores, (float *)keys + key * size, size, 1, queries, 1, size);
  EACH_LANE(i) scores[i] = where((own == segments[key + i]) & (position >= key + i), scores[i], all(-__builtin_inff()));
}

INLINE void copy_rows(float *to, long to_stride, const float *from, long from_stride, long seq, long size, float scale) {
  for (long t = 0; t < seq; t++)
    for (long d = 0; d < size / LANES; d++) ((Vector *)(to + t * to_stride))[d] = ((Vector *)(from + t * from_stride))[d] * scale;
}

// (q, k, v, segment_ids) -> (out, the log of each softmax's denominator as [batch, heads, seq])
INLINE void attend(Call call, long task, long size) {
  const long seq = DIM(0, 1), heads = DIM(0, 2), kv_heads = DIM(1, 2), row = task / kv_heads, kv = task % kv_heads;
  const long stride = heads * size, kv_stride = kv_heads * size, at_kv = row * seq * kv_stride + kv * size;
  const int *segments = (int *)IN(3) + row * seq;
  const float scale = 1 / __builtin_sqrtf(size);
  const long table = seq * size / LANES;
  Vector *keys = aligned_alloc(sizeof(Vector), sizeof(Vector) * (2 * table + seq + size));
  Vector *values = keys + table, *shares = values + table, *queries = shares + seq;
  copy_rows((float *)keys, size, (float *)IN(1) + at_kv, kv_stride, seq, size, 1);
  copy_rows((float *)values, size, (float *)IN(2) + at_kv, kv_stride, seq, size, 1);

  for (long head = kv * heads / kv_heads; head < (kv + 1) * heads / kv_heads; head++)
    for (long query = 0; query < seq; query += LANES) {
      const long at = (row * seq + query) * stride + head * size, seen = query + LANES;
      to_lanes(queries, (float *)IN(0) + at, stride, size, scale);
      Vector peak = all(-__builtin_inff()), total = {0};
      for (long key = 0; key < seen; key += LANES) {
        Vector scores[LANES];
        score(scores, keys, queries, size, segments, key, query);
        EACH_LANE(i) peak = larger(shares[key + i] = scores[i], peak);
      }
      for (long key = 0; key < seen; key++) total += shares[key] = exponential(shares[key] - peak);
      mix_rows((float *)OUT(0) + at, stride, shares, seen, values, size, 1 / total);
      const long softmax = (row * heads + head) * seq + query;
      *(Vector *)((float *)OUT(1) + softmax) = peak;
      *(Vector *)((float *)OUT(2) + softmax) = 1 / total;
    }
  free(keys);
}

// (q, k, v, segment_ids, out, peak, inverse_total, d_out) -> (d_q, d_k, d_v)
INLINE void attend_backward(Call call, long task, long size) {
  const long seq = DIM(0, 1), heads = DIM(0, 2), kv_heads = DIM(1, 2), row = task / kv_heads, kv = task % kv_heads;
  const long stride = heads * size, kv_stride = kv_heads * size, at_kv = row * seq * kv_stride + kv * size;
  const int *segments = (int *)IN(3) + row * seq;
  const float scale = 1 / __builtin_sqrtf(size);
  const long table = seq * size / LANES;
  Vector *keys = aligned_alloc(sizeof(Vector), sizeof(Vector) * (4 * table + seq + 2 * size));
  Vector *values = keys + table, *d_keys = values + table, *d_values = d_keys + table, *d_scores = d_values + table;
  Vector *queries = d_scores + seq, *pulls = queries + size;
  copy_rows((float *)keys, size, (float *)IN(1) + at_kv, kv_stride, seq, size, 1);
  copy_rows((float *)values, size, (float *)IN(2) + at_kv, kv_stride, seq, size, 1);
  for (long i = 0; i < 2 * table; i++) d_keys[i] = all(0);

  for (long head = kv * heads / kv_heads; head < (kv + 1) * heads / kv_heads; head++)
    for (long query = 0; query < seq; query += LANES) {
      const long at = (row * seq + query) * stride + head * size, seen = query + LANES;
      const float *q = (float *)IN(0) + at, *out = (float *)IN(4) + at, *d_out = (float *)IN(7) + at;
      const long softmax = (row * heads + head) * seq + query;
      const Vector peak = *(Vector *)((float *)IN(5) + softmax), inverse_total = *(Vector *)((float *)IN(6) + softmax);
      to_lanes(queries, out, stride, size, 1);
      to_lanes(pulls, d_out, stride, size, 1);
      Vector mean = {0};
      for (long d = 0; d < size; d++) mean += queries[d] * pulls[d];
      to_lanes(queries, q, stride, size, scale);
      for (long key = 0; key < seen; key += LANES) {
        Vector scores[LANES], shares[LANES], d_shares[LANES] = {0};
        score(scores, keys, queries, size, segments, key, query);
        EACH_LANE(i) shares[i] = exponential(scores[i] - peak) * inverse_total;
        multiply_add(d_shares, (float *)values + key * size, size, 1, pulls, 1, size);
        EACH_LANE(i) d_scores[key + i] = shares[i] * (d_shares[i] - mean);
        add_rows(d_values + key * size / LANES, shares, d_out, stride, size);
        add_rows(d_keys + key * size / LANES, d_scores + key, q, stride, size);
      }
      mix_rows((float *)OUT(0) + at, stride, d_scores, seen, keys, size, all(scale));
    }
  copy_rows((float *)OUT(1) + at_kv, kv_stride, (float *)d_keys, size, seq, size, scale);
  copy_rows((float *)OUT(2) + at_kv, kv_stride, (float *)d_values, size, seq, size, 1);
  free(keys);
}

KERNEL(attention, DIM(1, 0) * DIM(1, 2)) { attend(call, task, HEAD_DIM); }

KERNEL(attention_backward, DIM(1, 0) * DIM(1, 2)) { attend_backward(call, task, HEAD_DIM); }
