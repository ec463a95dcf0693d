// Vectors of eight floats, which need no alignment.

#define LANES 8
#define INLINE static inline __attribute__((always_inline))
#define EACH_LANE(i) _Pragma("GCC unroll 8") for (int i = 0; i < LANES; i++)

typedef float Vector __attribute__((vector_size(32), aligned(4)));
typedef float Half __attribute__((vector_size(16), aligned(4)));
typedef int Integers __attribute__((vector_size(32), aligned(4)));

INLINE Vector all(float x) { return (Vector){x, x, x, x, x, x, x, x}; }

INLINE Vector where(Integers mask, Vector yes, Vector no) {
  return (Vector)((mask & (Integers)yes) | (~mask & (Integers)no));
}

// Where either is NaN, it gives `b`.
INLINE Vector larger(Vector a, Vector b) { return __builtin_ia32_maxps256(a, b); }

INLINE float sum(Vector x) {
  Half half = (Half){x[0], x[1], x[2], x[3]} + (Half){x[4], x[5], x[6], x[7]};
  return (half[0] + half[2]) + (half[1] + half[3]);
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, for x up to 88. It is exactly 0 from -88 down, and NaN stays NaN.
INLINE Vector exponential(Vector x) {
  x = larger(all(-88), x);
  Vector n = __builtin_ia32_roundps256(x * 1.44269504f, 0);
  Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, of which the first multiplies exactly.
  Vector tail = 0.16666521f + r * (0.04166839f + r * (0.00836871f + r * 0.00138146f));  // Taylor's terms, evened out.
  return (1 + r * (1 + r * (0.5f + r * tail))) * (Vector)((__builtin_convertvector(n, Integers) + 127) << 23);
}
