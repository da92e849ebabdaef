"""Generation rates through the server, for `benchmarks.compare`."""

import contextlib
import http.client
import json
import re
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.api_rate import OPTIONS
from benchmarks.engines import TERNARY


def server_rate(model: Path, threads: int, clients: int, prompt: int, generated: int) -> float:
    """Tokens a second that streaming clients receive in total, from when the last of them has started."""
    with _server(model, threads) as port, ThreadPoolExecutor(clients) as executor:
        _arrivals(port, [0], 4)
        prompts = [list(range(1000 * client + 1, 1000 * client + 1 + prompt)) for client in range(clients)]
        arrivals = list(executor.map(lambda ids: _arrivals(port, ids, generated), prompts))
    start, end = max(times[0] for times in arrivals), max(times[-1] for times in arrivals)
    return sum(moment > start for times in arrivals for moment in times) / (end - start)


@contextlib.contextmanager
def _server(model: Path, threads: int) -> Iterator[int]:
    command = [*TERNARY, "serve", "-m", str(model), "-t", str(threads), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(int(match[1]) for line in process.stderr if (match := re.search(r"serving .*?:(\d+)", line)))
        finally:
            process.terminate()


def _arrivals(port: int, ids: list[int], generated: int) -> list[float]:
    """When each piece of text came. A token that is half a character is not counted, to our own cost."""
    request = {"prompt": ids, "max_tokens": generated, "stream": True, **OPTIONS, "seed": ids[0]}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(request))
        return [time.perf_counter() for line in connection.getresponse() if b'"finish_reason": null' in line]
