import json
import os
import socket
import sys


def post(path, body):
    data = json.dumps(body).encode()
    with socket.socket(socket.AF_UNIX) as gateway:
        gateway.connect(os.environ["TRIALFLEET_GATEWAY"])
        head = f"POST {path} HTTP/1.1\r\nHost: gateway\r\nConnection: close\r\nContent-Length: {len(data)}"
        gateway.sendall(f"{head}\r\nContent-Type: application/json\r\n\r\n".encode() + data)
        return json.loads(gateway.makefile("rb").read().partition(b"\r\n\r\n")[2])


request = json.load(sys.stdin)
with open(os.environ["STARTS"], "a") as starts:
    starts.write(f"evaluate {json.dumps(request, sort_keys=True)}\n")
prompt = post("/v1/tools/echo", request["params"])["output"]
reply = post("/v1/chat/completions", {"model": "small", "messages": [{"role": "user", "content": prompt}]})
answer = reply["choices"][0]["message"]["content"]
print(json.dumps({"accuracy": int(answer) / 10, "notes": f"The model said {answer}."}))
