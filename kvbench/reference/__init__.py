"""The PyTorch twins of the kernels. They are the specification, and hold every shape fixed to stay exact."""
