"""What every module of generated kernels has after its back end's dialect."""

PRELUDE = r"""
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef float f32;

FUNCTION f32 from_bfloat(u16 b) { return FLOAT_OF((u32)b << 16); }
FUNCTION u16 bfloat_of(f32 x) {
  u32 bits = BITS_OF(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
FUNCTION u16 next_half(u16 from, u16 to) {
  f32 a = from_half(from), b = from_half(to);
  if (a != a || b != b) return 0x7e00;
  if (a == b) return from;
  if (a == 0) return (to & 0x8000) | 1;
  return (a < b) == (a > 0) ? from + 1 : from - 1;
}
FUNCTION u64 power(u64 base, u64 exponent) {
  u64 result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}
"""
