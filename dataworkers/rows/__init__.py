"""The schedule by rows, for rows that are not known until they are read."""
