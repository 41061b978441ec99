"""Calling the gateway as a program would."""

import json
from dataclasses import fields

import httpx2

from trialfleet_workers.gateway.recording import RecordedCalls, ReplayContext

PRICE = {"input": 2, "output": 10}


def http(gateway):
    transport = httpx2.HTTPTransport(uds=str(gateway.sockets["TRIALFLEET_GATEWAY"]), verify=False)
    return httpx2.Client(transport=transport, base_url="http://gateway/v1", timeout=60)


def post(gateway, path, body):
    with http(gateway) as client:
        return client.post(path, json=body)


def chat(gateway, text="hi", **parameters):
    body = {"model": "small", "messages": [{"role": "user", "content": text}]} | parameters
    return post(gateway, "/chat/completions", body)


def records(context):
    return [
        record for name in ("calls", "gateway") for record in json.loads(context.attachments.get(name, "[]"))
    ]


def replaying(bind, recorded, **keys):
    context = bind(**keys)
    return ReplayContext(
        *(getattr(context, f.name) for f in fields(context)), RecordedCalls(records(recorded))
    )
