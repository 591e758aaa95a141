"""Registers the report tab where the package was copied in. An installed package registers it by itself."""

from importlib.metadata import entry_points

if not entry_points(group="airflow.plugins", name="llm_batch"):
    from airflow_llm_batch.airflow.plugin import LLMBatchPlugin  # noqa: F401
