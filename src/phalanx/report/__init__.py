"""Plots and self-contained HTML pages, made from run folders alone."""
