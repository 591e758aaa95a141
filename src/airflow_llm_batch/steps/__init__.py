"""The four steps of a run: shard, infer, collect and load. They share nothing but the store."""
