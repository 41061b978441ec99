"""An agent that plans a graph of tool calls, runs it, and then answers or plans again."""

import json
import os
import socket
import sys
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from graphlib import CycleError, TopologicalSorter
from http.client import HTTPConnection

TASKS = {
    "How many grams do a bolt and a hinge weigh together?": 112,
    "How many grams do a bracket, a washer and a bolt weigh together?": 260,
}
RULES = (
    'Reply with JSON alone: either {"answer": NUMBER}, or a plan, {"calls": {ID: {"tool": NAME, '
    '"arguments": {...}}}}. An argument "$ID" stands for the output of that call. '
)
ADVICE = {
    "none": "",
    "whole-graph": "Put every call that you need in one plan. ",
    "stepwise": "Plan only calls whose arguments you already know. ",
}


class BadPlan(Exception):
    pass


def gateway(path, body=None):
    connection = HTTPConnection("gateway")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(os.environ["TRIALFLEET_GATEWAY"])
    connection.request(*(("GET", path) if body is None else ("POST", path, json.dumps(body))))
    response = connection.getresponse()
    reply = json.load(response)
    if response.status != 200:
        sys.exit(f"the gateway answered {response.status}: {reply}")
    return reply


def substituted(value, lookup):
    if isinstance(value, dict):
        return {key: substituted(item, lookup) for key, item in value.items()}
    if isinstance(value, list):
        return [substituted(item, lookup) for item in value]
    return lookup(value[1:]) if isinstance(value, str) and value.startswith("$") else value


def ordered(calls, tools):
    """The plan as a graph. It is checked whole, before any of it runs."""
    if not isinstance(calls, dict) or not calls:
        raise BadPlan('there is neither "answer" nor "calls"')
    graph = TopologicalSorter()
    for name, call in calls.items():
        if not isinstance(call, dict) or not isinstance(call.get("arguments"), dict):
            raise BadPlan(f"{name} has no arguments")
        if call.get("tool") not in tools:
            raise BadPlan(f"{name} uses the unknown tool {call.get('tool')}")
        needs = []
        substituted(call["arguments"], needs.append)
        if unknown := [need for need in needs if need not in calls]:
            raise BadPlan(f"{name} needs the unknown call {unknown[0]}")
        graph.add(name, *needs)
    try:
        graph.prepare()
    except CycleError as error:
        raise BadPlan(f"there is a cycle: {' -> '.join(error.args[1])}") from None
    return graph


def execute(calls, graph):
    """Start each call as soon as those that it needs have ended."""
    outputs, running = {}, {}
    with ThreadPoolExecutor(8) as pool:
        while graph.is_active():
            for name in graph.get_ready():
                arguments = substituted(calls[name]["arguments"], outputs.get)
                running[pool.submit(gateway, f"/v1/tools/{calls[name]['tool']}", arguments)] = name
            for ended in wait(running, return_when=FIRST_COMPLETED).done:
                name, result = running.pop(ended), ended.result()
                outputs[name] = result["error"] or result["output"].strip()
                graph.done(name)
    # Sorting makes the next prompt the same whichever call ended first, which `trialfleet replay` needs.
    return dict(sorted(outputs.items()))


def solve(task, params, tools):
    system = f"{RULES}{ADVICE[params['advice']]}Tools: {json.dumps(tools)}"
    messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    for _ in range(params["turns"]):
        request = {"model": "planner", "messages": messages, "response_format": {"type": "json_object"}}
        text = gateway("/v1/chat/completions", request)["choices"][0]["message"]["content"] or ""
        try:
            if not isinstance(step := json.loads(text), dict):
                raise BadPlan("the reply is not a JSON object")
            if "answer" in step:
                return step["answer"]
            graph = ordered(step.get("calls"), [tool["name"] for tool in tools])
            news = {"outputs": execute(step["calls"], graph)}
        except (BadPlan, json.JSONDecodeError) as problem:
            news = {"rejected": str(problem)}
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": json.dumps(news)}]
    return None


def main():
    params = json.load(sys.stdin)["params"]
    tools = [tool["function"] for tool in gateway("/v1/tools")["data"]]
    solved = [solve(task, params, tools) == answer for task, answer in TASKS.items()]
    print(json.dumps({"solved": sum(solved) / len(solved)}))


if __name__ == "__main__":
    main()
