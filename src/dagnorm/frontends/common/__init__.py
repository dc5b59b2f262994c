"""Builds the nodes of a network for the tracer's rules, and refuses or opens the result.

Read `moves.py` first: it defines the values that all the builders take. `arithmetic.py`,
`windows.py` and `activations.py` build the other ops, and `spelled.py` recognises an activation
that is written as several. `refusal.py` and `opening.py` deal with the ops that have no path norm,
and `rows.py` checks that a model treats each row of a batch on its own.
"""
