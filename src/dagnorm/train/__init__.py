"""Training with a small path norm: the penalty, the proximal optimiser and the estimator."""
