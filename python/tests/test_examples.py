"""Both example agents, against a scripted OpenAI-compatible endpoint on loopback."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STEPS = ["n = word_count('one two three')\nprint(n)\nn / 0", "final_answer(n * 14)"]


@pytest.fixture
def endpoint():
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Authorization"]) == (
                "/v1/chat/completions",
                "Bearer key",
            )
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            message = {
                "role": "assistant",
                "content": f"Next.\n```python\n{STEPS[len(requests) - 1]}\n```",
            }
            usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
            body = json.dumps(
                {"choices": [{"index": 0, "message": message}], "usage": usage}
            ).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        yield (
            {**os.environ, "OPENAI_BASE_URL": url, "OPENAI_API_KEY": "key", "OPENAI_MODEL": "m"},
            requests,
        )
        server.shutdown()


def test_the_smolagents_example(endpoint):
    env, requests = endpoint
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples/smolagents_agent.py", "task"], env=env, text=True
    )
    assert printed.endswith("Answer: 42\n")
    assert "ZeroDivisionError" in json.dumps(requests[1])


def test_the_rust_example(backend, endpoint, tmp_path):
    env, requests = endpoint
    (config := tmp_path / "agent.toml").write_text(f"backend = '{backend}'")
    # The same selection as the tests', so that nothing is built twice.
    build = ["cargo", "build", "--workspace", "--examples", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(build, cwd=ROOT).splitlines())
    (program,) = (each["executable"] for each in messages if each.get("executable"))
    printed = subprocess.check_output([program, config, "task"], env=env, text=True)
    assert printed.endswith(f"Answer: 42\n2 steps on {backend}, 200 input and 20 output tokens\n")
    assert requests[1]["messages"][-1]["content"].startswith(
        "Logs:\n3\n\nError:\nCode execution failed at line 'n / 0'"
    )


def test_the_tree_search_example():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/tree_search.py"], text=True)
    first, last = re.search(r"^1000 branches .* from (\S+) to (\S+)", printed).groups()
    assert float(last) < float(first) * 0.7
