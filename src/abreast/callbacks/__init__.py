"""transformers' callbacks across ranks, and the callbacks that display and log a run. See docs/logs.md."""
