"""The path penalty and the proximal optimiser, for a user's own training loop."""
