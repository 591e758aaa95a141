"""List prices per token, from the table that ships inside genai-prices. Nothing is fetched."""

from __future__ import annotations

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from airflow_llm_batch.domain.prices import Price


def list_price(model: str, *, provider: str | None = None, url: str | None = None) -> Price | None:
    """The on-demand price of `model` from a `provider` (genai-prices' id for it) or at an API's `url`.

    `None` if the provider or the model is not in the table. Where long prompts cost more, this is the lowest tier.
    """
    from genai_prices.data_snapshot import get_snapshot

    if not (provider or url):
        return None  # the table would guess a vendor from the name, and price a self-hosted model as theirs
    try:
        _, found = get_snapshot().find_provider_model(model, None, provider, url)
    except LookupError:
        return None
    prices = found.get_prices(datetime.now(UTC))
    per_input, per_output = (_dollars(getattr(prices, name, None)) for name in ("input_mtok", "output_mtok"))
    return Price(input=per_input, output=per_output) if per_input or per_output else None


def scaled(price: Price, factor: float) -> Price:
    return replace(price, input=price.input * factor, output=price.output * factor)


def _dollars(rate: Any) -> float:
    return float(getattr(rate, "base", rate) or 0)
