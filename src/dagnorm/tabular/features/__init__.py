"""From typed columns to the features in [−1, 1] that a network reads."""
