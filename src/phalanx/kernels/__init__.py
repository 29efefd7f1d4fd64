"""Numba primitives for the CPU. Each is tested against the plain PyTorch expression."""
