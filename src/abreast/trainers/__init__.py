"""TRL's interface. A trainer takes a script's arguments, and builds the model, the loader, the algorithm and the loop."""
