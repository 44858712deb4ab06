"""Where a worker's tasks run: on its own thread, in a process, or on Ray."""
