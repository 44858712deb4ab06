"""The tasks that workers run: all the calls into the source, `map`, `collate` and `transform`."""
