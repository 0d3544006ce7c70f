"""How OpenCL C spells the few macros and functions that generated kernels need."""

DIALECT = r"""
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
