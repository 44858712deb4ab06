"""Batches of sequences: padding, buckets, lanes and packing. Pure: no threads."""
