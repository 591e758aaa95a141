"""A real MLServer that runs include/mlserver with SmolLM2, on loopback."""

import json
import os
import shutil
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.llama import CONTEXT_TOKENS, serving, smollm_folder
from tests.support.machine import ROOT, free_port, side_environment

MODELS = ("chat-default", "chat-named", "chat-custom")
NAMED_TEMPLATE = (
    "{{ bos_token }}system\nSources:{% for document in documents %} {{ document.text }}{% endfor %}<|im_end|>\n"
    "<|im_start|>user\n{{ messages[-1].content }}<|im_end|>\n<|im_start|>assistant\n"
)


@contextmanager
def mlserver(models=MODELS):
    """Yield the URL of a server with these of the shipped models loaded, each with SmolLM2's weights."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(ROOT / "include" / "mlserver", Path(scratch) / "mlserver")
        weights = _weights_with_a_named_template(Path(scratch) / "weights")
        for model in MODELS:
            if model not in models:
                shutil.rmtree(folder / "models" / model)
                continue
            with _editing(folder / "models" / model / "model-settings.json") as settings:
                config = settings["parameters"]["extra"]["config"]
                config["model_settings"] = {"model": str(weights), "max_model_len": CONTEXT_TOKENS}
        with _editing(folder / "settings.json") as settings:
            settings.update(http_port=free_port(), grpc_port=free_port())
        url = f"http://127.0.0.1:{settings['http_port']}"
        command = [_environment() / "bin" / "mlserver", "start", folder]
        variables = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        with serving(command, [f"{url}/v2/models/{model}/ready" for model in models], cwd=scratch, env=variables):
            yield url


def _environment():
    """MLServer's own packages come first. torch and transformers are ours, which spares a second copy of each."""
    folder = side_environment("mlserver", ["mlserver==1.7.1", "uvloop<0.22"])
    (site,) = folder.glob("lib/python*/site-packages")
    if not (site / "borrowed.pth").exists():
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def _weights_with_a_named_template(folder):
    """The models that come with named templates are too large to test with, so SmolLM2 is given one."""
    folder.mkdir()
    for file in smollm_folder().iterdir():
        (shutil.copyfile if file.name == "tokenizer_config.json" else os.symlink)(file, folder / file.name)
    with _editing(folder / "tokenizer_config.json") as config:
        templates = {"default": config["chat_template"], "rag": NAMED_TEMPLATE}
        config["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]
    return folder


@contextmanager
def _editing(path):
    value = json.loads(path.read_text())
    yield value
    path.write_text(json.dumps(value))
