"""Rounds of one step: parties send vectors, and the coordinator moves the model."""
