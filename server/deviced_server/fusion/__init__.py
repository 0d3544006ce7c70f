"""Turns a graph into a few kernels. It does no I/O, and only `llvm` knows of any one target.

graph -> simplify -> planner (analysis, analysis_cache, cost) -> schedule -> lowering -> llvm
"""
