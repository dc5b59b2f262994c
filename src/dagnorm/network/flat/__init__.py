"""A network as a list of steps on flat vectors, which is how bounds over a box see it."""
