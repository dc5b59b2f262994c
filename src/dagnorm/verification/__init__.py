"""Bounds on a network's outputs over a region of inputs. docs/ranges.md explains the method.

``from_graph`` and ``from_dag`` turn a network into a ``program`` of ``steps`` on flat vectors,
joined by linear ``maps``. A ``sweep`` bounds every step over a batch of ``regions``. ``search``
splits a box to close the gap, and ``radii`` grows a ball while a class is proved. ``ellipsoids``
and ``rounding`` use the same program for Euclidean bounds. Only ``from_dag`` and ``ellipsoids``
need PyTorch.
"""
