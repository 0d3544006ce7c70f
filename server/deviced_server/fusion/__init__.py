"""Turns a graph into a few kernels. It does no I/O, and only the emitters know of a target.

graph -> simplify -> planner (analysis, analysis_cache, cost) -> schedule -> lowering -> llvm
                                                                                          -> clike
"""
