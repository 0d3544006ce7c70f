"""How CUDA C++ spells the few macros and functions that generated kernels need."""

DIALECT = r"""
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
