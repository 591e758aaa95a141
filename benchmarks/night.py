"""One whole run of ours, with the model's part left out of the time."""

from benchmarks.measure import Cost, call, measure


def night(corpus: str, store: str) -> tuple[Cost, Cost]:
    """What `shard` costs, and then harvest with `collect`."""
    sharded = measure("ours.shard", corpus, store)
    call("model.answer_files", f"{store}/shards/*/input/*.jsonl", [("/input/", "/output/job/")])
    return sharded, measure("ours.finish", corpus, store, sharded.value["run"])
