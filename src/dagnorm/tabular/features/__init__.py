"""From typed columns to the features that a network reads.

Read ``encoding.py`` first, which handles a whole table. ``columns.py`` has a class for each kind of
column, and ``sparse.py`` the matrix that holds the features.
"""
