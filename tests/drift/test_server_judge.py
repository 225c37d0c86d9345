import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from robust_rlhf import ServerJudge


def verdict(case):
    if case["request"] == "fair":
        return "A" if case["answer_a"] == "good" else "**B**."
    return {"first": "A", "chatty": "A fine pair of answers."}.get(case["request"])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        reply = verdict(
            json.loads(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][1]["content"])
        )
        body = (
            {"choices": [{"message": {"content": reply}}]}
            if reply
            else {"error": {"message": self.headers["Authorization"]}}
        )
        self.send_response(200 if reply else 401)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_both_orders_cancel_position_bias_and_failures_are_missing(url, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    judge = ServerJudge(url, "judge")
    wins = judge.wins(
        ["refused", "fair", "fair", "first", "chatty"], ["a", "good", "bad", "a", "a"], ["b", "bad", "good", "b", "b"]
    )
    np.testing.assert_array_equal(wins, [np.nan, 1, 0, 0.5, np.nan])
    assert judge.failures == 4
    assert "AuthenticationError" in caplog.text
    assert "sk-secret" not in caplog.text
