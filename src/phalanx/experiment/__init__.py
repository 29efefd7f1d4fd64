"""Experiments: their files, the training loop, and run folders."""
