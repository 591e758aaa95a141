"""SageMaker's Hugging Face container on loopback: the toolkit's real decoder and encoder, in front of a real model.

The toolkit has an environment of its own, without torch. So this file also runs there as a script, which serves
/ping and /invocations and asks the test process, over its standard streams, for each prediction.
"""

import contextlib
import functools
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@contextlib.contextmanager
def hf_container(model=SST2):
    """Yield the URL of a text-classification container."""
    from tests.support.machine import side_environment

    environment = side_environment(
        "hf-toolkit",
        ["--no-deps", "sagemaker-huggingface-inference-toolkit==2.6.0", "sagemaker-inference==1.10.1"],
        ["numpy", "scipy", "pillow", "six", "psutil", "retrying", "multi-model-server==1.1.11"],
    )
    command = [environment / "bin" / "python", "-I", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            classify = _pipeline(model)
            port = process.stdout.readline().strip()
            assert port.isdecimal(), "the toolkit's server did not start"
            threading.Thread(target=_predict, args=(process, classify), daemon=True).start()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            process.wait()


@functools.cache
def _pipeline(model):
    from transformers import pipeline

    return pipeline("text-classification", model=model, device="cpu")


def _predict(process, classify):
    for line in process.stdout:
        try:
            # As the toolkit's handler does: other keys are ignored, and a body without `inputs` is the input.
            request = json.loads(line)
            reply = {"result": classify(request.pop("inputs", request), **(request.pop("parameters", None) or {}))}
        except Exception as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), file=process.stdin, flush=True)


def _serve():
    from sagemaker_huggingface_inference_toolkit import decoder_encoder

    one_at_a_time = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            self.reply(200 if self.path == "/ping" else 404, "")

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            accept = self.headers.get("Accept", "*/*").replace("*/*", "application/json")
            try:
                request = decoder_encoder.decode(body.decode(), self.headers["Content-Type"])
                with one_at_a_time:
                    print(json.dumps(request), flush=True)
                    prediction = json.loads(sys.stdin.readline())
                if "error" in prediction:
                    raise ValueError(prediction["error"])
                self.reply(200, decoder_encoder.encode(prediction["result"], accept))
            except Exception as error:
                failure = {"code": 400, "type": "InternalServerException", "message": str(error)}
                self.reply(400, json.dumps(failure, indent=2))

        def reply(self, status, text):
            self.send_response(status)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve()
