"""Servers on loopback that follow the protocols of vLLM, SGLang, TEI and OpenAI, with their traps."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForSequenceClassification


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append(request)
            self.server.headers.append(dict(self.headers))
            status, body = self.server.script(self.path, request)
        self.send_response(status)
        if status == 307:
            self.send_header("Location", body)
        self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *args):
        pass


@contextmanager
def listening(script):
    """`script` takes a request's path and JSON, and gives the reply's status and body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.headers, server.lock = script, [], [], threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


_TOO_LONG = {
    "vllm": (400, {"error": {"message": "This model's maximum context length is 40 tokens."}}),
    "sglang": (400, {"error": {"message": "The input is longer than the maximum allowed length."}}),
    "tei": (422, {"message": "Input validation error: `inputs` must have less than 40 tokens.", "code": 422}),
}


def classifier(kind, folder, context=None):
    """It differs from `transformers` wherever the real server does.

    A decoder is read at its last token, even if that is the pad. Token ids carry no segments. TEI takes text, and adds
    special tokens to it. Scores are squashed unless the request says otherwise. One long text fails its whole request.
    """
    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")

    @torch.no_grad()
    def outputs(ids, segments, raw):
        if hasattr(model, "score"):
            logits = model.score(model.base_model(torch.tensor([ids])).last_hidden_state[0, -1])
        else:
            logits = model(torch.tensor([ids]), token_type_ids=torch.tensor([segments])).logits[0]
        return (logits if raw else logits.softmax(0) if len(logits) > 1 else logits.sigmoid()).tolist()

    def script(path, request):
        if path != ("/predict" if kind == "tei" else "/classify"):
            return 404, {"detail": "Not Found"}
        if kind == "tei":
            rows = [(text.ids, text.type_ids) for text in (tokenizer.encode(*item) for item in request["inputs"])]
        else:
            rows = [(ids, [0] * len(ids)) for ids in request["input" if kind == "vllm" else "input_ids"]]
        if context and max(len(ids) for ids, _ in rows) > context:
            return _TOO_LONG[kind]
        raw = {"vllm": request.get("use_activation") is False, "sglang": True, "tei": request.get("raw_scores")}[kind]
        scores = [outputs(*row, raw) for row in rows]
        if kind == "vllm":
            return 200, {"data": [{"index": n, "probs": row} for n, row in enumerate(scores)][::-1]}
        if kind == "sglang":
            return 200, [{"embedding": row, "meta_info": {}} for row in scores]
        labelled = [[{"label": model.config.id2label[n], "score": s} for n, s in enumerate(row)] for row in scores]
        return 200, [sorted(row, key=lambda entry: -entry["score"]) for row in labelled]

    return script


def said(content, **more):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": "stop"}], **more}


def judging(verdict):
    """`verdict` takes the JSON object in the user's turn, and gives the reply's text."""

    def script(path, request):
        content = request["messages"][-1]["content"]
        return said(verdict(json.loads(content[content.index("{") :])))

    return script
