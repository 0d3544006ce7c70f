"""Source kernels for the tests, in words that macros turn into CUDA C++ or OpenCL C."""

import deviced

_WORDS = {
    "GPU": {
        "KERNEL": "__global__ void",
        "GLOBAL": "",
        "POSITION(axis)": "(axis ? ALONG(y) : ALONG(x))",
        "ALONG(a)": "blockIdx.a * blockDim.a + threadIdx.a",
        "MEMBER": "threadIdx.x",
        "BARRIER": "__syncthreads()",
        "SHARED_PARAMETER": "",
        "SHARED_DECLARATION": "extern __shared__ int shared[]",
    },
    "OPENCL": {
        "KERNEL": "__kernel void",
        "GLOBAL": "__global",
        "POSITION(axis)": "get_global_id(axis)",
        "MEMBER": "get_local_id(0)",
        "BARRIER": "barrier(CLK_LOCAL_MEM_FENCE)",
        "SHARED_PARAMETER": ", __local int* shared",
        "SHARED_DECLARATION": "",
    },
}

SOURCE = r"""
#include "parts/offset.h"
typedef struct { int whole; float part; } Pair;

KERNEL scale(GLOBAL const float* x, float factor, int count, GLOBAL float* out) {
  int at = POSITION(0);
  if (at < count) out[at] = x[at] * factor + OFFSET + BONUS;
}
KERNEL accumulate(GLOBAL int* total, GLOBAL int* spoilt, GLOBAL int* places, Pair pair) {
  int at = POSITION(1) * 4 + POSITION(0);
  total[at] += spoilt[at] + pair.whole + (int)pair.part;
  spoilt[at] = -1;
  places[at] += at;
}
KERNEL reverse(GLOBAL const int* x, GLOBAL int* out SHARED_PARAMETER) {
  SHARED_DECLARATION;
  shared[MEMBER] = x[POSITION(0)];
  BARRIER;
  out[POSITION(0)] = shared[63 - MEMBER];
}
KERNEL greet(int times) {
  for (int turn = 0; turn < times; turn++) printf("hello %d\n", turn);
}
KERNEL stray(GLOBAL int* x, long far) { x[far] = 1; }
KERNEL spin(GLOBAL volatile int* x) { while (x[0] == 0) x[1]++; }
"""
NAMES = ["scale", "accumulate", "reverse", "greet", "stray", "spin"]


def kernel(device_type, name, source=SOURCE, **defines):
    headers = {"parts/offset.h": "#define OFFSET 100"}
    return deviced.Kernel(
        source, name, defines=_WORDS[device_type] | {"BONUS": 0} | defines, headers=headers
    )
