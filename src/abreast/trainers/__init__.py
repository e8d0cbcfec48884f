"""TRL's interface. From a script's arguments, a trainer builds the model, the loader, the algorithm and the loop."""
