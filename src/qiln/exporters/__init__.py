"""Programs as text for other tools."""
