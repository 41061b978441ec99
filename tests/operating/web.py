"""Asking Flower or the dashboard over HTTP."""

import base64
import http.client
import json
from dataclasses import dataclass


@dataclass
class Answer:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        assert self.status == 200, self
        return json.loads(self.text)


def ask(port, path, method="GET", login=None, address="127.0.0.1", body=None, **headers):
    if login:
        headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
    connection = http.client.HTTPConnection(address, port, timeout=60)
    try:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return Answer(response.status, dict(response.headers), response.read().decode())
    finally:
        connection.close()
