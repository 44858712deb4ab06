"""The concurrent core: the window of tickets, the one lock around it, and the worker threads."""
