"""Gradient estimators: what a party computes from its data at each step."""
