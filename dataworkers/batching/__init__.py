"""Which rows make which batch: fixed sizes, shuffle pools, buckets, lanes and packing."""
