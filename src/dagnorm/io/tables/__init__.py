"""From a file or a data frame to columns of numbers, categories and dates.

Read ``reading.py`` first: it has `read_table`. A file is unpacked (``opening.py``) and split into a
`Grid` of named columns (``grid.py``). A frame comes in through ``frames.py``. Either way each
column becomes `Cells`, and ``columns.py`` decides its kind and reads it. The result is recorded
in a `Schema`, by which ``new_columns.py`` reads new rows the same way. ``roles.py`` reads a
training table that also has weights, groups or an order.
"""
