"""From a file or a frame to typed columns, and from those to features in [−1, 1]."""
