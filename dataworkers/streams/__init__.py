"""The user's streams and samplers, which can only be read in order, by one thread."""
