"""Transformations that take a whole program."""
