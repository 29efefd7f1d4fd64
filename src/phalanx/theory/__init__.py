"""The constants of a problem, and what the convergence theorems make of them."""
