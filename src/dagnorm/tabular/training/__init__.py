"""From features, labels and a loss to a network with a small path norm."""
