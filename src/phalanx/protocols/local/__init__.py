"""Parties take several steps on their own between exchanges."""
