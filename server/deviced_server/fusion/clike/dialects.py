"""All that differs between CUDA C++ and OpenCL C: the spelling of a few macros and functions."""

CUDA = r"""
typedef long long i64;
typedef unsigned long long u64;
typedef double f64;
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads) void
#define FUNCTION static __device__ inline
#define GLOBAL
#define SHARED __shared__
#define ALIGNED(bytes) __align__(bytes)
#define BLOCK blockIdx.x
#define THREAD threadIdx.x
#define BARRIER __syncthreads()
#define FLOAT_OF __uint_as_float
#define BITS_OF __float_as_uint
#define DOUBLE_OF(bits) __longlong_as_double((i64)(bits))
FUNCTION float from_half(unsigned short h) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h));
  return x;
}
FUNCTION unsigned short half_of_f32(float x) {
  unsigned short h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x));
  return h;
}
FUNCTION unsigned short half_of_f64(double x) {
  unsigned short h;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(h) : "d"(x));
  return h;
}
"""

OPENCL = r"""
#pragma OPENCL FP_CONTRACT OFF
typedef long i64;
typedef ulong u64;
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define BLOCK get_group_id(0)
#define THREAD get_local_id(0)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define FLOAT_OF as_float
#define BITS_OF as_uint
#define DOUBLE_OF as_double
FUNCTION float from_half(ushort h) { return vload_half(0, (half*)&h); }
FUNCTION ushort half_of_f32(float x) {
  ushort h;
  vstore_half_rte(x, 0, (half*)&h);
  return h;
}
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
FUNCTION ushort half_of_f64(double x) {
  ushort h;
  vstore_half_rte(x, 0, (half*)&h);
  return h;
}
#endif
"""

COMMON = r"""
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
