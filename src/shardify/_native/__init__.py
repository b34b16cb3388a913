"""Support for numba kernels: their decorators and cache, intrinsics, and CRC-32."""
