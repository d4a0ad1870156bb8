"""Numba infrastructure: kernel decorators, the compilation cache, SIMD intrinsics and kernel replay."""
