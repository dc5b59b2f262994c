"""From a `TrainingSet` to a `Model` whose network has a small loss and a small path norm.

Read ``search.py`` first. From there the calls go down in this order:

1. ``search.py`` tries the kinds of network in ``candidates.py``, and blends them. For a given λ it
   calls ``minimise.py`` instead.
2. ``validation.py`` trains one network for each fold.
3. ``descent.py`` plans one run of the optimiser on a `Problem`.
4. ``compiled.py`` and ``kernel.py`` do that run on the CPU, or ``general.py`` on a torch device.

A network is a `Weights`, shaped by a `NetworkSpec`. ``surgery.py`` adds and removes its neurons.
"""
