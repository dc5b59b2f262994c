"""Capturing a PyTorch model by watching one forward pass."""
