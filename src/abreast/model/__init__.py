"""Running any transformers decoder over flat tokens, with no model code of our own."""
