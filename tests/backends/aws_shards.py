"""One shard's job on the simulator, driven by hand."""

import uuid

from airflow_llm_batch.domain.jobs import ShardFile, input_uri
from tests.backends.aws_wire import by_record, encode, session
from tests.support.machine import wait_for


class _Connections:
    def aws_client(self, service, access):
        return session().client(service, region_name=access.region_name)


CONNECTIONS = _Connections()


class Shard:
    def __init__(self, simulator, backend, recipe, *files):
        """Upload `files`, which are lists of texts. Records are numbered through all of them."""
        self.uri, self.files = f"s3://lake/store/shards/{uuid.uuid4().hex}", []
        self.lines = encode(backend, recipe, *(text for texts in files for text in texts))
        s3, first = simulator.client("s3"), 0
        for number, texts in enumerate(files):
            file = ShardFile(f"part-{number:05}.jsonl", list(range(first, first + len(texts))))
            body = b"".join(self.lines[record] for record in file.records)
            s3.put_object(Bucket="lake", Key=input_uri(self.uri).removeprefix("s3://lake/") + file.name, Body=body)
            self.files.append(file)
            first += len(texts)
        self.target = backend._target(recipe, CONNECTIONS)
        self.jobs = backend._jobs(self.target, CONNECTIONS)

    def run(self):
        """The job's last status, and its replies by record."""
        job = self.jobs.submit(self.uri)
        wait_for(lambda: self.jobs.status(job).ended, "the job to end", seconds=30, every=0.01)
        return self.jobs.status(job), by_record(self.jobs.harvest(job, self.uri, self.files))
