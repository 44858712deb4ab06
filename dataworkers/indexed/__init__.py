"""The schedule by index, for batches whose indices are known before they are fetched."""
