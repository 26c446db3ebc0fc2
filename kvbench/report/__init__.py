"""Plots, pages and tables from stored results. It needs neither torch nor a GPU."""
