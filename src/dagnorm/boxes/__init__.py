"""Bounds on a network's outputs over a region of inputs. docs/ranges.md explains the method.

`translate` turns a network into a program of `steps` on flat vectors, joined by linear `maps`. A
`sweep` bounds every step over a batch of `regions`, and `search` splits a box to close the gap.
`radii` finds certified radii by sweeps. `ellipsoids` and `rounding` use the same program for
Euclidean bounds. Only `translate` and `ellipsoids` need PyTorch.
"""
