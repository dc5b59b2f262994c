"""Norms, Lipschitz bounds, saliency and pruning, for graphs and networks alike."""
