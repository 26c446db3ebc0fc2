"""Turns a sweep into cases, checks each one, times it, and hands back rows."""
