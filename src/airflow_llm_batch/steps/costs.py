"""Tokens and dollars, before and after they are spent."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_llm_batch.domain.errors import ConfigError
from airflow_llm_batch.domain.prices import Price
from airflow_llm_batch.domain.requests import Recipe

_START_UP_SECONDS = 300
_SLOWEST_PACE = 2
_TOKENS_PER_FIELD = 16
# A common word is one token and a long one several; digits go in threes; each other sign or character stands alone.
_TOKEN = re.compile(r"[A-Za-z]{1,9}|\d{1,3}|[\u00c0-\u058f]{1,3}|\n+|\S")


def count_tokens(text: str) -> int:
    """An estimate that needs no tokenizer."""
    return len(_TOKEN.findall(text))


def typical_output_tokens(recipe: Recipe) -> float:
    """A guess at one answer's length, for settings that have no answers yet."""
    output = recipe.output
    guess = {
        "labels": 1 + sum(map(count_tokens, output.labels)) / max(1, len(output.labels)),
        "json": _TOKENS_PER_FIELD * max(1, len((output.schema or {}).get("properties", ()))),
        "text": recipe.max_tokens / 2,
    }
    return min(guess.get(output.kind, 0), recipe.max_tokens)


def total(costs: Sequence[float | None]) -> float | None:
    """Unknown if any part is."""
    return None if None in costs else sum(cost or 0.0 for cost in costs)


@dataclass(frozen=True, kw_only=True)
class Tariff:
    """What one run's requests cost. `None` is unknown."""

    job: Price | None
    direct: Price | None
    max_output: int
    instances: int = 0

    def expected(
        self, records: float, input_tokens: float, output_tokens: float, *, direct: bool, jobs: int = 1
    ) -> float | None:
        return self._cost(records, input_tokens, output_tokens, direct, jobs, pace=1)

    def worst(self, records: int, size: float, *, direct: bool, jobs: int = 1) -> float | None:
        """A token is never shorter than a byte, so the lines' `size` bounds the input whatever the tokenizer."""
        return self._cost(records, size, records * self.max_output, direct, jobs, pace=_SLOWEST_PACE)

    def require_known(self, *, direct: bool) -> None:
        if self.worst(1, 1, direct=direct) is None:
            example = "instance_hour=..., records_per_hour=..." if self.instances else "input=..., output=..."
            raise ConfigError(
                "max_cost_usd cannot be kept, because this model's price is unknown. "
                f"Give the back end price=Price({example}), or remove max_cost_usd."
            )

    def _cost(
        self, records: float, input_tokens: float, output_tokens: float, direct: bool, jobs: int, pace: float
    ) -> float | None:
        price = self.direct if direct else self.job
        if not records:
            return 0.0
        if price is None or (price.instance_hour and not price.records_per_hour):
            return None
        seconds = records / price.records_per_hour * 3600 if price.records_per_hour else 0.0
        return price.cost(input_tokens, output_tokens, pace * (seconds + jobs * self.instances * _START_UP_SECONDS))
