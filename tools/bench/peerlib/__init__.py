"""What the comparisons are made of."""
