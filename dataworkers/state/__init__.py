"""Merges and migrates saved states, which needs no loader."""
