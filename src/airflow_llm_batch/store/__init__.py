"""The folder that every run of a batch shares: the log, shards, answers and runs."""
