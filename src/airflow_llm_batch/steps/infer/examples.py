"""Showing a few unusable answers, so that an error about quality explains itself."""

from __future__ import annotations

import pyarrow.compute as pc

from airflow_llm_batch.domain.columns import REPLIES
from airflow_llm_batch.steps.session import Session
from airflow_llm_batch.store import answers

_EXAMPLES = 5


def unusable_examples(session: Session) -> str:
    lines: list[str] = []
    for shard, close in session.own_closes():
        if close.tally.unusable and shard.answer_file:
            for replies in answers.read(session.store.files, shard.answer_file, REPLIES.names):
                parsed = session.parser.parse(replies).select(["llm_status", "llm_error"])
                bad = parsed.append_column("text", replies["text"]).filter(pc.field("llm_status") != "ok")
                for row in bad[: _EXAMPLES - len(lines)].to_pylist():
                    said = "" if row["text"] is None else f" The model wrote: {row['text'][:200]!r}"
                    lines.append(f"  {row['llm_status']}: {str(row['llm_error'])[:300]}{said}")
                if len(lines) == _EXAMPLES:
                    return "\n".join(lines)
    return "\n".join(lines)
