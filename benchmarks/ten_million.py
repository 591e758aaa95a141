"""Ten million short documents against one million: time, memory and temporary disk."""

import argparse

from benchmarks.measure import call, require, scratch, show, verdict
from benchmarks.night import night

DOCUMENT_BYTES = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    most = parser.parse_args().rows
    costs, totals = {}, []
    for rows in (most // 10, most):
        with scratch() as store:
            sharded, finished = night(call("corpus.parquet", rows, DOCUMENT_BYTES), str(store))
        require(finished.value["ok"] == rows, "every row is answered")
        costs |= {f"{rows:,}: shard": sharded, f"{rows:,}: harvest and collect": finished}
        totals.append(sharded + finished)
    show(costs)
    verdict("ten times the rows, over the time", totals[1].seconds / totals[0].seconds, "x", most=11)
    verdict("peak memory", totals[1].peak_mb, " MB", most=1000)


if __name__ == "__main__":
    main()
