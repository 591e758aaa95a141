"""Waiting for a run whose jobs were submitted with `wait=False`."""

from airflow_llm_batch.airflow.sensor import BatchSensor

__all__ = ["BatchSensor"]
