"""Positions as plain JSON: saving, loading, merging and migrating them."""
