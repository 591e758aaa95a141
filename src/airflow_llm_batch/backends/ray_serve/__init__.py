"""Models served by Ray Serve, on one machine or many."""
