"""Proofs about a network's outputs over a box of inputs. docs/background/methods.md has the method.

The three public calls are in ``verifying.py``, ``ranges.py`` and ``radius.py``. Each turns its
model into a flat program (`dagnorm.network.flat`), and what it seeks into ``goals.py``.

Read ``sweep.py`` first, which bounds every neuron over a batch of ``regions.py``, and then
``search.py``, which closes the gap by branch and bound. The search takes parts from a
``frontier.py``, and hands them to the ``compiled`` package if the network has only ReLUs, or else
to ``box_splitting.py``. ``attack.py`` looks for good inputs meanwhile.
"""
