"""What methods that sample their own training data have in common."""
