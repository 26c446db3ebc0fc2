"""`kvbench compare`: judges one run against another. It needs neither torch nor a GPU."""
