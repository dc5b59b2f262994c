"""The path penalty and the proximal optimiser, for a user's own training loop.

Read ``penalty.py`` first. ``proximal.py`` takes its soft thresholds from the penalty.
"""
