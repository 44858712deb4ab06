"""One file for each kind of source, and the readers that turn a source into tasks."""
