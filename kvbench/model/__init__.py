"""A model's description, its weights, its forward pass and the engine that serves requests."""
