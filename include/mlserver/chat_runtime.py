"""An MLServer runtime that answers one conversation a request with a transformers chat model.

It reads the `role`, `content`, `type` and `documents` tensors. `parameters.extra.config` in model-settings.json names
the model and, as `chat_template`, one of the model's templates or a .jinja file beside those settings.
"""

from __future__ import annotations

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError, TemplateSyntaxError
from mlserver import MLModel
from mlserver.codecs import StringCodec
from mlserver.errors import InferenceError, MLServerError
from mlserver.types import InferenceRequest, InferenceResponse, Parameters
from transformers import AutoModelForCausalLM, AutoTokenizer

SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
NOT_IMPLEMENTED = 501  # Tells the client that no request like this one can succeed, where 400 would blame one row.
# transformers cannot load two models at once. MLServer reloads this module for each, and the lock must outlive that.
LOADING = globals().get("LOADING") or threading.Lock()


class ChatRuntime(MLModel):
    async def load(self) -> bool:
        # One thread: generation leaves the event loop free for readiness probes, and never runs twice at once.
        self._thread = ThreadPoolExecutor(1)
        await asyncio.wrap_future(self._thread.submit(self._load))
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        return await asyncio.wrap_future(self._thread.submit(self._answer, payload))

    def _load(self) -> None:
        if self.settings.max_batch_size > 1:
            raise MLServerError("Set max_batch_size to 0: adaptive batching would merge different conversations.")
        config = self.settings.parameters.extra["config"]
        name = config["model_settings"]["model"]
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._template = self._find_template(config.get("chat_template"))
        device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
        with LOADING:
            self._model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        self._window = config["model_settings"].get("max_model_len") or self._model.config.max_position_embeddings

    def _find_template(self, choice: str | None) -> str:
        if choice and choice.endswith(".jinja"):
            return (Path(self.settings.parameters.uri) / choice).read_text(encoding="utf-8-sig")
        own = self._tokenizer.chat_template
        named = own if isinstance(own, dict) else {"default": own} if own else {}
        if (choice := choice or "default") not in named:
            raise MLServerError(f"The model has no chat template {choice!r}. It has: {', '.join(named) or 'none'}.")
        return named[choice]

    def _answer(self, payload: InferenceRequest) -> InferenceResponse:
        arguments = dict(getattr(payload.parameters, "kwargs", None) or {})
        max_tokens = arguments.pop("max_tokens", 256)
        if unknown := arguments.keys() - SAMPLING:
            raise MLServerError(f"Unknown parameters {sorted(unknown)}. Known: {sorted(SAMPLING)}.", NOT_IMPLEMENTED)
        if temperature := arguments.pop("temperature", None):
            arguments["temperature"] = float(temperature)

        # The template writes the BOS token where the model wants one, so the tokenizer must not add another.
        inputs = self._tokenizer(self._prompt(payload), add_special_tokens=False, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        if length >= self._window:
            raise InferenceError(f"The prompt has {length} tokens, and the context window holds {self._window}.")
        tokens = self._model.generate(
            inputs["input_ids"].to(self._model.device),
            attention_mask=inputs["attention_mask"].to(self._model.device),
            max_new_tokens=min(max_tokens, self._window - length),
            do_sample=bool(temperature),
            **arguments,
        )[0].tolist()

        stops = self._model.generation_config.eos_token_id
        stopped = tokens[-1] in (stops if isinstance(stops, list) else [stops])
        answer = self._tokenizer.decode(tokens[length : -1 if stopped else None], skip_special_tokens=True)
        outputs = {"role": "assistant", "content": answer, "type": "text"}
        if any(wanted.name == "prompt" for wanted in payload.outputs or []):
            outputs["prompt"] = self._tokenizer.decode(tokens[:length])
        return InferenceResponse(
            model_name=self.name,
            outputs=[StringCodec.encode_output(name, [text], use_bytes=False) for name, text in outputs.items()],
            parameters=Parameters(
                finish_reason="stop" if stopped else "length", input_tokens=length, output_tokens=len(tokens) - length
            ),
        )

    def _prompt(self, payload: InferenceRequest) -> str:
        messages, documents = _read_tensors(payload)
        prompt = self._render(messages, documents)
        # Some RAG templates cannot render with no documents at all, so compare with different ones.
        if documents and prompt == self._render(messages, [{**documents[0], "text": "?"}, *documents]):
            raise MLServerError(
                f"The chat template of {self.name} ignores documents. Set chat_template in its model-settings.json to "
                "one that uses them.",
                NOT_IMPLEMENTED,
            )
        for index, document in enumerate(documents):
            changed = {name: f"{value}?" if isinstance(value, str) else value for name, value in document.items()}
            others = [*documents[:index], changed, *documents[index + 1 :]]
            if changed != document and prompt == self._render(messages, others):
                raise InferenceError(f"The chat template reads no field of document {index + 1}: {sorted(document)}.")
        return prompt

    def _render(self, messages: list[dict[str, str]], documents: list[dict[str, Any]]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                documents=documents or None,
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
            )
        except TemplateSyntaxError as error:
            raise MLServerError(f"Line {error.lineno} of the chat template: {error}", NOT_IMPLEMENTED) from None
        except (TemplateError, TypeError, ValueError) as error:
            raise InferenceError(f"The chat template cannot render this conversation: {error}") from None


def _read_tensors(payload: InferenceRequest) -> tuple[list[dict[str, str]], list[dict[str, Any]]]:
    try:
        tensors = {tensor.name: StringCodec.decode_input(tensor) for tensor in payload.inputs}
        messages = []
        for role, content, types in zip(tensors["role"], tensors["content"], tensors["type"], strict=True):
            if set(json.loads(types)) != {"text"}:
                raise InferenceError(f"Only parts of type text are understood, not {types}.")
            messages.append({"role": role, "content": "".join(json.loads(content))})
        return messages, [dict(json.loads(document)) for document in tensors.get("documents", [])]
    except (KeyError, TypeError, ValueError) as error:
        raise InferenceError(
            "A request needs the tensors role, content and type, with one item for each turn. Items of content and "
            f"type are JSON lists, and those of documents are JSON objects. ({error!r})"
        ) from None
