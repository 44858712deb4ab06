"""Splits: the small deterministic machines into which rows of unknown number are dealt."""
