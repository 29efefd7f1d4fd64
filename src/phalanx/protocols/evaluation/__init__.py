"""Measuring a model and its parties without reading their rows."""
