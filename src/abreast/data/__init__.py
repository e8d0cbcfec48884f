"""Files to rows, rows to token sequences, their order, and the plan of a step. Nothing here communicates."""
