"""What the simulated account allows, and how the simulator reads the facts that AWS leaves open."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

ACCOUNT = "123456789012"
ROLE = f"arn:aws:iam::{ACCOUNT}:role/llm-batch"


@dataclass(kw_only=True, slots=True)
class Quotas:
    """Service quotas, with AWS's defaults. Bedrock's hold per model and Region, SageMaker's per type and Region."""

    jobs: int = 100
    min_records: int = 100
    records_per_file: int = 100_000
    records_per_job: int = 100_000
    file_bytes: int = 10**9
    job_bytes: int = 5 * 10**9
    instances: int = 20
    """Transform instances of each type that `instances_by_type` does not name. A new account often has 0."""
    instances_by_type: dict[str, int] = field(default_factory=dict)
    page_size: int = 1000
    """The most jobs or quotas in one page of a listing, whatever the caller asks for."""

    def instances_of(self, instance_type: str) -> int:
        return self.instances_by_type.get(instance_type, self.instances)


@dataclass(kw_only=True, slots=True)
class Readings:
    """One switch for each behaviour that AWS does not document. A sound client works either way."""

    token_is_forgotten: bool = False
    changed_replay_is_refused: bool = False
    name_clash_is_validation_error: bool = False
    ended_job_frees_its_name: bool = False
    job_quota_is_validation_error: bool = False
    late_stop_is_conflict: bool = False
    record_ids_are_strict: bool = False
    output_folders_are_flattened: bool = False
    error_codes_are_strings: bool = False
    errors_have_extra_keys: bool = False
    unprocessed_records_are_errors: bool = False
    stopped_job_has_manifest: bool = False
    failed_job_has_no_output: bool = False
    missing_transform_is_not_found: bool = False
    json_lines_join_is_refused: bool = False
    filtered_string_is_bare: bool = False

    @classmethod
    def names(cls) -> list[str]:
        return [switch.name for switch in fields(cls)]

    @classmethod
    def opposite(cls) -> Readings:
        """Every switch on."""
        return cls(**dict.fromkeys(cls.names(), True))
