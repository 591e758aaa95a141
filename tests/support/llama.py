"""A real OpenAI-compatible server: llama.cpp with SmolLM2, on loopback."""

import fcntl
import json
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.machine import TOOLS, free_port, program, wait_for

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_TOKENS = 512


@contextmanager
def llama_server(*options):
    """Yield the URL of a server that chats and embeds under the name "smollm2"."""
    port = free_port()
    command = [program("llama-server"), "--model", gguf_file(), "--alias", "smollm2", "--offline", "--no-webui"]
    command += ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--parallel", 2, "--no-warmup", "--cache-ram", 0]
    command += ["--ctx-size", 2 * CONTEXT_TOKENS, "--embeddings", "--pooling", "mean", *options]
    with serving(command, [f"http://127.0.0.1:{port}/health"]):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def serving(command, ready_urls, **popen):
    """Run a server until the block ends, which starts once all of its URLs reply 200."""

    def ready():
        assert process.poll() is None, f"{command[0]} ended early:\n{Path(log.name).read_text()[-3000:]}"
        try:
            return all(client.get(url).is_success for url in ready_urls)
        except httpx.TransportError:
            return False

    with tempfile.NamedTemporaryFile() as log, httpx.Client(trust_env=False) as client:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **popen)
        try:
            wait_for(ready, command[0], seconds=300)
            yield
        finally:
            process.kill()
            process.wait()


def smollm_folder():
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    wanted = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    try:
        folder = Path(snapshot_download(SMOLLM, allow_patterns=wanted, local_files_only=True))
        if (folder / "model.safetensors").exists():
            return folder
    except LocalEntryNotFoundError:
        pass
    return Path(snapshot_download(SMOLLM, allow_patterns=wanted))


def gguf_file():
    path = TOOLS / "smollm2-135m-instruct-q8.gguf"
    TOOLS.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _write_gguf(smollm_folder(), path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
    return path


def _write_gguf(folder, path):
    import gguf
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in load_file(folder / "model.safetensors").items():
        weights, kind = tensor.float().numpy(), gguf.GGMLQuantizationType.F32
        if count := heads.get(name.split(".")[-2]):
            # transformers rotates the two halves of a head against each other, and llama.cpp rotates adjacent pairs.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        if weights.ndim == 2:
            kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
