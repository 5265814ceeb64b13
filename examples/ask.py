"""Asks the demo's model one question. `make demo` runs this after `infdeploy up`."""

import json
import urllib.request

QUESTION = "What is the capital of France?"

body = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "messages": [{"role": "user", "content": QUESTION}],
    "max_tokens": 32,
    "temperature": 0,
}
request = urllib.request.Request(
    "http://127.0.0.1:8000/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
)
without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
with without_proxy.open(request, timeout=120) as response:
    print(f"Q: {QUESTION}\nA: {json.load(response)['choices'][0]['message']['content']}")
