"""Smaller models: `prune` sets weights to zero, and `shrink` removes whole channels."""
