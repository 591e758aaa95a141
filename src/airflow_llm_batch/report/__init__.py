"""What people look at: the state of a run, read from the store alone."""
