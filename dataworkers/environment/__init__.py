"""What surrounds a loader: the machine, the launcher, and the caller's settings and generators."""
