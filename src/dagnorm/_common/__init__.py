"""What every package shares: errors, magnitudes, wording, progress and the Numba wrapper."""
