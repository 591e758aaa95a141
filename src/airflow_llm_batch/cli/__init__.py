"""The `llm-batch` command."""

from airflow_llm_batch.cli.app import main

__all__ = ["main"]
