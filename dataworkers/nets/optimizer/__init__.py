"""Runs a traced graph in shared buffers and cache-sized tiles, with the same bits."""
