"""Looks into the user's objects, for what would make work on another thread or process wrong."""
