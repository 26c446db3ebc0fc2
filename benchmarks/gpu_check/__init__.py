"""`make gpu-check` and `make gpu-import`: qualify a checkout on a GPU, and publish the results."""
