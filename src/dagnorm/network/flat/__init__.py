"""A network as a list of steps on flat float64 vectors, which is how bounds over a box see it.

Read ``steps.py`` first: a step is a weighted sum of earlier steps, or a nonlinear function that
lies between two lines. ``program.py`` puts the steps in order and runs them. ``from_dag.py`` and
``from_graph.py`` translate a `Network` and a `Graph`. Only ``from_dag.py`` needs PyTorch.
"""
