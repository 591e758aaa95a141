"""How often `Local`'s default model picks the right one of four Banking77 intents, through `Batch.run`.

    python -m benchmarks.banking77 path/to/banking77/test.csv

The file is the test split of PolyAI's Banking77 (Casanueva et al., 2020; CC BY 4.0), which has 40 messages for each
intent. The labels are the data set's own names, with spaces for underscores. Exits 1 unless every row has an answer.
"""

from __future__ import annotations

import argparse
import sys
import tempfile

import pandas as pd

from airflow_llm_batch import Batch, Corpus, Labels
from airflow_llm_batch.backends import Local

INTENTS = ["card_arrival", "exchange_rate", "change_pin", "terminate_account"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv")
    rows = pd.read_csv(parser.parse_args().csv)
    rows = rows[rows.category.isin(INTENTS)].assign(intent=rows.category.str.replace("_", " ")).reset_index()
    backend = Local()
    with tempfile.TemporaryDirectory() as store:
        summary = Batch(
            corpus=Corpus.from_frame(rows, key="index", keep=["intent"]),
            prompt="{{ text }}\n\nWhat is this message to a bank about?",
            output=Labels([intent.replace("_", " ") for intent in INTENTS]),
            backend=backend,
            store=store,
        ).run()
        results = summary.to_pandas()
    right = int((results.answer == results.intent).sum())
    print(pd.crosstab(results.intent, results.answer).to_string())
    print(f"{backend.model}: {right} of {len(rows)} right ({right / len(rows):.1%})")
    return int(summary.counts != {"ok": len(rows)})


if __name__ == "__main__":
    sys.exit(main())
