"""Small helpers that every package shares. Read ``errors`` first, then ``magnitude``.

- ``errors``: the exceptions, and warnings to the user.
- ``magnitude``: numbers that cannot overflow, which hold path norms.
- ``wording``: how messages format arguments, users' text and numbers.
- ``document``: a result as paragraphs and tables, rendered as text or HTML.
- ``declared_ranges``: parses ``x_range`` and ``y_range`` arguments.
- ``compiled`` and ``kernel_cache``: the Numba wrapper and its cache on disk.
- ``arrays`` and ``progress``: array type aliases, and a progress bar.
"""
