"""Runners carry a protocol's messages, and own time and failure."""
