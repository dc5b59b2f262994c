"""What both front ends build networks from: one builder for each kind of op."""
