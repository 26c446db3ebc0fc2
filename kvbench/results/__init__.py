"""The stored form of a run. It needs neither torch nor a GPU."""
