"""Speed and memory, against peers in the same run. `make bench` runs them all; docs/performance.md has the figures."""

import os

# However a benchmark is started, it stays on loopback. Its children inherit that, with any endpoint that it sets.
if "LLM_BATCH_BENCHMARK" not in os.environ:
    from tests.support.machine import LOOPBACK_ONLY

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(LOOPBACK_ONLY, LLM_BATCH_BENCHMARK="1")
