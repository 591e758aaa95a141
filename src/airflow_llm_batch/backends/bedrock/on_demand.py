"""Direct calls, for the pilot and for remainders too small to be a job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from airflow_llm_batch.backends.aws.errors import AWS_ERRORS, code_of, is_denied, message_of, status_of, translate
from airflow_llm_batch.backends.aws.objects import mend
from airflow_llm_batch.backends.bedrock.hints import hint, set_up_hint
from airflow_llm_batch.backends.bedrock.outputs import error_reply, model_reply
from airflow_llm_batch.domain.errors import BusyError
from airflow_llm_batch.domain.replies import Reply

# Too large, too slow, or too much for the model: the next request may well pass.
_ABOUT_THE_REQUEST = (408, 413, 424, 500)


class OnDemand:
    """Sends a job line's own `modelInput`, so that both ways of running ask exactly the same."""

    batch_size = 1
    concurrency = 4

    def __init__(self, runtime: Any, model: str, family: str) -> None:
        self._runtime = runtime
        self._model = model
        self._family = family

    def answer(self, lines: Sequence[bytes]) -> list[Reply]:
        return [self._answer(msgspec.json.decode(line)["modelInput"]) for line in lines]

    def _answer(self, body: dict[str, Any]) -> Reply:
        try:
            return model_reply(self._family, self._call(body))
        except msgspec.DecodeError:
            return Reply("retry", error="Bedrock's reply was not JSON.")
        except AWS_ERRORS as error:
            code, message = code_of(error), message_of(error)
            if code == "ServiceQuotaExceededException":
                raise BusyError(message) from error
            if status_of(error) in _ABOUT_THE_REQUEST or (code == "ValidationException" and not set_up_hint(message)):
                return error_reply(status_of(error), message)
            hinter = _denied_hint if is_denied(error) else hint
            raise translate(error, f"call {self._model} on demand", hinter) from error

    def _call(self, body: dict[str, Any]) -> Any:
        if self._family != "converse":
            response = self._runtime.invoke_model(
                modelId=self._model,
                body=msgspec.json.encode(body),
                contentType="application/json",
                accept="application/json",
            )
            return msgspec.json.decode(mend(response["body"].read()))
        response = self._runtime.converse(modelId=self._model, **body)
        # botocore lets lone surrogates through, and Arrow would refuse them.
        for block in response.get("output", {}).get("message", {}).get("content", ()):
            if block.get("text"):
                block["text"] = block["text"].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return response


def _denied_hint(message: str) -> str:
    if "invokemodel" in message.casefold() or not hint(message):
        return (
            "Direct calls use the caller's own rights, not the role's. Allow the caller bedrock:InvokeModel "
            "(`llm-batch iam` prints the policy), or set leftovers='pending' to make none."
        )
    return hint(message)
