"""Checks, cuts and joins rows. Pure: no threads and no user code."""
