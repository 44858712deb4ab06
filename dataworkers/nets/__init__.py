"""Nets: ops over named arrays, and functions that are traced into them."""
