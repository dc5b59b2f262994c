"""Norms, saliency, heaviest paths and Lipschitz bounds, for graphs and networks alike.

Read ``norms.py`` first. Its functions ask `subject.measurable` for a `MeasurableGraph` or a
`MeasurableNetwork`, which have the same methods and call the sweeps in ``dagnorm.graph`` and
``dagnorm.network``. The tight bounds of ``lipschitz`` come from ``changes`` and ``ellipsoids``.
"""
