"""Notices user code that may give wrong data, which the loader cannot put right itself."""
