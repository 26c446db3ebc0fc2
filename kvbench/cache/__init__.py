"""Page accounting and prefix indexes, on the host and without torch."""
