"""Runs user code in other processes. Each worker is still a thread, which relays its jobs."""
