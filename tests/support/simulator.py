"""A fresh simulated AWS account for one test.

    from tests.support.simulator import ROLE, simulator  # noqa: F401

The environment points boto3, s3fs and child processes at it, and the bucket `lake` and the role ROLE exist.
Bedrock answers "echo: <last user turn>" until the test sets `simulator.answer = lambda question: ...`. A job is
InProgress at its first poll and has ended at its second. docs/simulator.md lists the faults and settings.
"""

import sys

import pytest

from airflow_llm_batch.simulator.api import ROLE, Answer, ContainerError, Fate, Quotas, Readings, Simulator

__all__ = ["ROLE", "Answer", "ContainerError", "Fate", "Quotas", "Readings", "simulator"]


@pytest.fixture
def simulator(monkeypatch):
    with Simulator() as running:
        for name, value in running.environment.items():
            monkeypatch.setenv(name, value)
        # fsspec would hand out a file system that is still connected to an earlier test's port.
        if s3fs := sys.modules.get("s3fs"):
            s3fs.S3FileSystem.clear_instance_cache()
        yield running
