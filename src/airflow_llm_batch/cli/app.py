"""Read the command line, run the command, and turn its outcome into an exit code."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from airflow_llm_batch.domain.errors import LLMBatchError
from airflow_llm_batch.simulator import command as simulator


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="llm-batch", description="Run a language model over a whole corpus.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    simulator.add_arguments(commands.add_parser("simulator", help="serve S3, Bedrock and SageMaker on this machine"))
    try:
        return simulator.serve(parser.parse_args(argv))
    except LLMBatchError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
