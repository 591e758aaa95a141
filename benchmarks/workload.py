"""The job that every contender does: triage support tickets into three typed fields."""

from typing import Literal

import pydantic

MODEL = "anthropic.claude-3-haiku-20240307-v1:0"
ROLE = "arn:aws:iam::123456789012:role/benchmark"
MAX_TOKENS = 200
TEMPLATE = "Triage this ticket.\n{{ subject }}\n{{ body }}"
JINJA_TEMPLATE = "Triage this ticket.\n{{ subject | trim }}\n{% if body %}{{ body }}{% else %}(no text){% endif %}"
"""The same text on this corpus, but it needs Jinja for every row."""


class Triage(pydantic.BaseModel):
    category: Literal["billing", "delivery", "account", "other"]
    urgency: int = pydantic.Field(ge=1, le=5)
    summary: str
