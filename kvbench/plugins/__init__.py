"""Users' own kernels, and kernels at other git revisions."""
