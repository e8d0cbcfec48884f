"""For each method, its config and the wiring of data, objectives and the loop."""
