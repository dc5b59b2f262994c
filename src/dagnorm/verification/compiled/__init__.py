"""Branch and bound for networks of ReLUs, compiled by Numba.

Read ``relu_dag.py`` first. ``reduction.py`` builds that DAG from a program. ``branching.py`` is the
search, which calls ``bounds.py``, ``dropping.py``, ``tuning.py`` and ``splits.py`` on each part of
the box. ``leaves.py`` settles a part that has no ReLU left to split.

Most arithmetic here is written as loops, which Numba compiles much faster than array expressions.
"""
