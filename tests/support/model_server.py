"""A scripted server with the OpenAI API on loopback, which keeps its own count of what it was asked."""

import json
import select
import statistics
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    """A whole HTTP response. A script may instead return text, or a dict to send as JSON text."""

    status: int = 200
    body: object = None
    headers: dict = field(default_factory=dict)


@dataclass
class Stream:
    """Server-sent events, each an object or a text. They may come from a generator that waits."""

    events: object


HANG = object()
"""Send nothing until the client goes away."""
DROP = object()
"""Close the connection without a response."""


def error(status, message="no", headers=None, **fields):
    return Reply(status, {"error": {"message": message, **fields}}, headers or {})


def completion(request, content, finish_reason="stop", **fields):
    """Tokens are counted as four characters each."""
    text = json.dumps(content) if isinstance(content, dict) else content
    limit = request.get("max_completion_tokens") or request["max_tokens"]
    prompt, written = len(json.dumps(request["messages"])) // 4 + 1, min(len(text or "") // 4 + 1, limit)
    message = {"role": "assistant", "content": text}
    body = {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 0,
        "model": f"{request['model']}-0001",
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written},
    }
    return Reply(body=body | fields)


class ModelServer(ThreadingHTTPServer):
    """`with ModelServer(script) as server`, where `script(request)` answers each request's JSON body."""

    request_queue_size = 256

    def __init__(self, script=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script or learner
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.headers, self.paths, self.usages = [], [], [], []
        self.hangs_ended = 0
        self.closing = threading.Event()
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *raised):
        self.closing.set()
        self.shutdown()
        self.server_close()

    @property
    def tokens(self):
        return sum(usage["total_tokens"] for usage in self.usages)

    def usd(self, price):
        inputs = sum(usage["prompt_tokens"] for usage in self.usages)
        return (inputs * price["input"] + (self.tokens - inputs) * price["output"]) / 1e6


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, data = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if len(data) < int(self.headers["Content-Length"]):
            return
        request = json.loads(data)
        with server.lock:
            server.requests.append(request)
            server.headers.append(self.headers)
            server.paths.append(self.path)
        known = self.path.partition("?")[0] in ("/v1/chat/completions", "/v1/responses", "/v1/messages")
        reply = server.script(request) if known else error(404, "no such path")
        if reply is HANG:
            while not server.closing.is_set() and not select.select([self.connection], [], [], 0.02)[0]:
                pass
            server.hangs_ended += 1
        elif isinstance(reply, Stream):
            self._stream(reply.events)
        elif reply is not DROP:
            self._send(reply if isinstance(reply, Reply) else completion(request, reply))

    def _stream(self, events):
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream; charset=utf-8")
            self.end_headers()
            for event in events:
                name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
                data = event if isinstance(event, str) else json.dumps(event)
                self.wfile.write(f"{name}data: {data}\n\n".encode())

    def _send(self, reply):
        if isinstance(reply.body, dict) and reply.body.get("usage"):
            self.server.usages.append(reply.body["usage"])
        data = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        with suppress(ConnectionError):
            self.send_response(reply.status)
            headers = {"Content-Type": "application/json", "Content-Length": len(data), **reply.headers}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def after(earlier, context):
    """Make `context` that of the attempt that follows the failed attempt whose context is `earlier`."""
    if earlier:
        context.blobs["calls"], context.earlier = earlier.attachments["calls"], "calls"
        context.needs = {*context.needs, "calls"}
    return context


def prompt_of(request):
    """The data of a request from the `llm` forecaster."""
    return json.loads(request["messages"][-1]["content"])


def learner(request):
    """A model that uses its evidence: a card for each parameter, with the mean at each of its values."""
    prompt = prompt_of(request)
    if prompt["task"] == "reflect":
        return {"cards": _cards(prompt)}
    cards = prompt["cards"] if "cards" in prompt else _cards(prompt)
    lessons = [json.loads(card["text"]) for card in cards]
    cites = [row["id"] for row in prompt.get("cards", prompt.get("evidence"))][:8]

    def guess(params):
        means = [lesson["means"].get(str(params[lesson["name"]]), lesson["all"]) for lesson in lessons]
        return sum(means) - sum(lesson["all"] for lesson in lessons[1:])

    return _forecasts(prompt, guess, cites)


def ignorer(request):
    """A model that reflects like the learner, and then forecasts from the option alone."""
    prompt = prompt_of(request)
    if prompt["task"] == "reflect":
        return {"cards": _cards(prompt)}
    return _forecasts(prompt, lambda params: sum(json.dumps(params).encode()) * 7919 % 101, [])


def _cards(prompt):
    metric = prompt["metrics"][0]["name"]
    rows = [row for row in prompt["evidence"] if row["status"] == "ok"]
    cards = []
    for name in rows[0]["params"] if rows else ():
        groups = {}
        for row in rows:
            groups.setdefault(str(row["params"][name]), []).append(row["metrics"][metric])
        lesson = {
            "name": name,
            "all": statistics.fmean(row["metrics"][metric] for row in rows),
            "means": {value: statistics.fmean(group) for value, group in groups.items()},
        }
        cards.append({"text": json.dumps(lesson), "cites": [row["id"] for row in rows[:8]]})
    return cards


def _forecasts(prompt, guess, cites):
    def one(middle):
        spread = {"p10": middle - 10, "p50": middle, "p90": middle + 10}
        return {"cites": cites, "success": 1, "metrics": {m["name"]: spread for m in prompt["metrics"]}}

    return {"forecasts": {option["id"]: one(guess(option["params"])) for option in prompt["options"]}}
