"""Post-train language models: no hangs, the same run on any number of processes, and fast."""
