"""Serverless training over a graph."""
