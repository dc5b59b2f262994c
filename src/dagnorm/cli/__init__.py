"""The command line. A command reads its flags, calls the library and prints the result.

Read ``app`` first: it lists the commands, each in the file of its name, and reports errors.
``output`` has the flags that all share, and ``models`` turns a MODEL argument into a network.

Commands import the library inside their functions, so that ``--help`` starts at once.
"""
