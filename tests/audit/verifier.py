"""A verifier of bundles that follows docs/audit.md, and shares no code with trialfleet.

Usage: python verifier.py BUNDLE. It prints the head, the result digest and the forecasts as JSON.
"""

import json
import struct
import sys
from hashlib import sha256
from zipfile import ZipFile

import rfc8785


def digest(data):
    return sha256(data).hexdigest()


def spelled(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def option_id(params):
    named = {" ".join(name.split()).casefold(): value for name, value in params.items()}
    whole = {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in named.items()}
    return digest(b"".join(spelled(name) + spelled(whole[name]) + b"," for name in sorted(whole)))[:16]


def forecast(data):
    """For each option: its chance of success, and p10, p50 and p90 of each metric."""
    n, m = struct.unpack_from("<II", data)
    numbers = struct.unpack(f"<{2 * m}d{n + 3 * n * m}f", data[8:])
    centre, scale, success, scaled = (
        numbers[:m],
        numbers[m : 2 * m],
        numbers[2 * m :],
        iter(numbers[2 * m + n :]),
    )
    return [
        [success[row], [[centre[k] + 2 * scale[k] * next(scaled) for _ in range(3)] for k in range(m)]]
        for row in range(n)
    ]


def verify(bundle):
    def lines(name):
        return [json.loads(line) for line in bundle.read(name).splitlines()]

    def payload(name):
        data = bundle.read(f"payloads/{name}")
        assert digest(data) == name, f"payload {name}"
        return data

    manifest, receipts = lines("bundle.json")[0], lines("receipts.jsonl")
    results = {line["key"]: line for line in lines("results.jsonl")}
    plan = json.loads(payload(receipts[0]["input"]))
    assert manifest["format"] == 1 and manifest["run"] == f"{plan['name']}-{receipts[0]['input'][:8]}", "id"
    head, allowed, picks, decisions, forecasts, outcomes = None, {}, {}, {}, [], {}
    for seq, receipt in enumerate(receipts):
        fields = rfc8785.dumps({name: value for name, value in receipt.items() if name != "hash"})
        assert (receipt["seq"], receipt["prev"]) == (seq, head), f"link {seq}"
        head = digest(b"trialfleet.receipt.v1\0" + fields)
        assert head == receipt["hash"], f"hash {seq}"
        given, made = (json.loads(payload(receipt[side])) for side in ("input", "output"))
        for name in given.get("payloads", []) + made.get("payloads", []):
            payload(name)
        for task, bound in zip(given.get("tasks", []), made.get("results", []), strict=True):
            result = results[key := digest(spelled(task))]
            assert digest(result["body"].encode()) == bound[0] and result["after_seq"] < seq, f"result {key}"
            blobs = {
                name: payload(blob) for name, blob in json.loads(result["body"]).get("blobs", {}).items()
            }
            forecasts += [forecast(blobs["forecast"])] if "forecast" in blobs else []
            if json.loads(payload(task[0]))["action"] == "evaluate":
                assert allowed[key] <= result["after_seq"], f"measured before it was picked {key}"
                outcomes[key] = json.loads(result["body"])
        if receipt["phase"] == "sample":
            picks[receipt["replicate"]] = []
        for key in [pick["key"] for pick in made.get("picks", [])] + made.get("retests", []):
            allowed.setdefault(key, seq)
        for one in made.get("decisions", []):
            decisions.setdefault(one["candidate"], [receipt["replicate"], None])[1] = one["decision"]
        for pick in (pick for pick in made.get("picks", []) if pick["key"]):
            assert option_id(pick["params"]) == pick["option"], f"option {pick['option']}"
            place = [made["for"], receipt["replicate"] or 0, receipt["round"] or 0, pick["arm"] or ""]
            picks.setdefault(receipt["replicate"], []).append(([*place, pick["option"]], pick["key"]))
    assert head == manifest["head"] and receipt["phase"] == "verdict", "end"

    measured = [(place, outcomes[key]) for lane in picks.values() for place, key in lane if key in outcomes]
    if inherited := plan.get("inheritance", {}).get("picks"):
        for pick in (pick for pick in json.loads(payload(inherited)) if pick["outcome"]):
            measured.append((["evaluate", 0, 0, pick["arm"] or "", pick["option"]], pick["outcome"]))
    rows = []
    for place, outcome in measured:
        values = [outcome["metrics"].get(metric["name"]) for metric in plan["metrics"] if outcome["metrics"]]
        rows.append([*place, outcome["status"], values])
    decided = [decision for _, decision in sorted(decisions.values(), key=lambda pair: pair[0])]
    verdict = made["verdict"]
    found = digest(spelled([sorted(rows), verdict["result"], verdict["comparisons"], *decided]))
    assert found == made["result_digest"], "result digest"
    return {"head": head, "result_digest": found, "forecasts": forecasts}


if __name__ == "__main__":
    print(json.dumps(verify(ZipFile(sys.argv[1]))))
