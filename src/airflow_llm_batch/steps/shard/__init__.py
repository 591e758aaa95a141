"""From a corpus to staged shards: `begin`, `scan`, `select` and `pack`, in that order."""
