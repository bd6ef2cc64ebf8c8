"""Values whose type depends on the path taken."""
