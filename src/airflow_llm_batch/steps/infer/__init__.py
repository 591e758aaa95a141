"""From staged shards to answers, in one loop: observe, decide, act."""
