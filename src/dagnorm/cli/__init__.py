"""The command line. A command parses, calls the library and prints.

Commands import the library inside their functions, so that ``--help`` starts at once.
"""
