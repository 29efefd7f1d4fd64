"""Both halves of a private run: what may be combined, what a party lets out, and masking.

Only `rules`, `floor` and `statement` are imported by an ordinary run.
"""
