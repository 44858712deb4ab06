"""Runs a schedule on a pool of workers, delivers its batches, and starts and stops all that."""
