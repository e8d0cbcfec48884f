"""The one training loop, and all that it communicates and stores."""
