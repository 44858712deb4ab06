"""The values and protocols that every other part shares. No threads, and no user code."""
