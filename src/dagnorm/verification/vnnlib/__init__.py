"""Properties in VNN-LIB files, which assert what a counterexample looks like.

``reading.py`` opens a file. ``version_1.py`` and ``version_2.py`` parse its text into a formula,
and ``formulas.py`` turns that into boxes and unsafe sets.
"""
