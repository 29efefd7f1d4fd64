"""BTARD: peers aggregate in a butterfly and check each other (Gorbunov et al., 2022)."""
