"""Source kernels through a sandbox, beside PyOpenCL in the caller's own process."""

import asyncio
import statistics
import subprocess
import sys
import time

import numpy as np

import deviced
from timing import Workload, print_table, seconds_each

COUNT, BLOCK = 1 << 24, 256
SOURCE = """
__kernel void polynomial(__global const float* x, float k, __global float* out) {
  float t = x[get_global_id(0)], total = 0;
  #pragma unroll
  for (int turn = 0; turn < 256; turn++) total = total * t + k;
  out[get_global_id(0)] = total;
}
__kernel void scale(__global const float* x, float k, __global float* out) {
  out[get_global_id(0)] = x[get_global_id(0)] * k;
}
"""
EXPECTED = {"polynomial": 4, "scale": 1}  # For an x of 0.5 and a k of 2.


class InProcess:
    def __init__(self, cl, name: str, count: int) -> None:
        self.cl, self.count, context = (
            cl,
            count,
            cl.Context(cl.get_platforms()[0].get_devices()[:1]),
        )
        self.queue = cl.CommandQueue(context)
        self.kernel = cl.Kernel(cl.Program(context, SOURCE).build(), name)
        self.x, self.out = (cl.Buffer(context, cl.mem_flags.READ_WRITE, 4 * count) for _ in "xo")
        cl.enqueue_copy(self.queue, self.x, np.full(count, 0.5, "float32"))

    def run(self, times: int, zeroes: bool = False) -> None:
        for _ in range(times):
            if zeroes:
                self.cl.enqueue_fill_buffer(
                    self.queue, self.out, np.zeros(32, "f4"), 0, 4 * self.count
                )
            self.kernel(self.queue, (self.count,), (BLOCK,), self.x, np.float32(2), self.out)
        self.queue.finish()

    def result(self) -> np.ndarray:
        self.cl.enqueue_copy(self.queue, result := np.empty(self.count, "float32"), self.out)
        return result


class Served:
    def __init__(self, client: deviced.Client, name: str, count: int) -> None:
        sandbox = client.get_or_create_executor("opencl:0", sandbox=True)
        self.kernel = sandbox.get_or_create_primitive(deviced.Kernel(SOURCE, name))
        self.stream = sandbox.create_stream()
        self.x = self.stream.upload(np.full(count, 0.5, "float32"))

    def run(self, times: int) -> None:
        for _ in range(times):
            self.out = None
            arguments = self.x, 2, deviced.Out(self.x)
            self.out = self.stream.launch(
                self.kernel, *arguments, grid=self.x.size // BLOCK, block=BLOCK
            )
        self.stream.sync()

    def result(self) -> np.ndarray:
        return np.asarray(self.out)


def print_first_launch(address: str) -> None:
    """In a new process, with everything imported."""
    import pyopencl as cl

    connect = deviced.connect
    began = time.perf_counter()
    runner = Served(connect(address), "scale", BLOCK) if address else InProcess(cl, "scale", BLOCK)
    runner.run(1)
    assert (runner.result() == 1).all()
    print(time.perf_counter() - began)


def first_launch(address: str) -> float:
    times = [float(subprocess.check_output([sys.executable, __file__, address])) for _ in range(8)]
    return statistics.median(times[1:])  # The first warms the caches.


def main() -> None:
    with deviced.local_server() as address, deviced.connect(address) as client:
        if not client.list_devices("opencl:0"):
            print("Skipped OpenCL: `deviced doctor` says what it needs.")
            return
        import pyopencl as cl

        rows = []
        for name, count, times in (
            ("polynomial", COUNT, 3),
            ("scale", COUNT, 10),
            ("scale", BLOCK, 500),
        ):
            theirs, ours = InProcess(cl, name, count), Served(client, name, count)
            workloads = [ours.run, theirs.run, lambda times, x=theirs: x.run(times, zeroes=True)]
            seconds = asyncio.run(
                seconds_each({n: Workload(x, times) for n, x in enumerate(workloads)})
            )
            assert (ours.result() == EXPECTED[name]).all()
            assert (theirs.result() == EXPECTED[name]).all()
            served, *direct = seconds.values()
            others = (f"{1e3 * each:.3f} ({served / each:.2f}x)" for each in direct)
            rows.append([name, f"{count:,}", f"{1e3 * served:.3f}", *others])
        header = ["kernel", "elements", "deviced", "PyOpenCL", "PyOpenCL, zeroing the result too"]
        print_table("A launch on opencl:0, ms", header, rows)
        served, direct = first_launch(address), first_launch("")
        print(
            f"\nA new process's first result: {1e3 * served:.1f} ms, and {1e3 * direct:.1f} ms with"
        )
        print(f"PyOpenCL's warm disk cache: {direct / served:.1f}x sooner (target 5x).")

        times = []
        for _ in range(5):
            client.get_executor("opencl:0", sandbox=True).close()
            began = time.perf_counter()
            Served(client, "scale", BLOCK).run(1)
            times.append(time.perf_counter() - began)
        print(f"A new sandbox, to its first result: {statistics.median(times):.2f} s.")


if __name__ == "__main__":
    print_first_launch(*sys.argv[1:]) if sys.argv[1:] else main()
