"""What runs circuits."""
