"""What kernels are built from: their decorators and cache, intrinsics, CRC-32 and row helpers."""
