"""A rule-based Chat Completions server on loopback, so that the example runs with no API key."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def build_reply(last_message):
    if last_message["role"] == "tool":
        return {"content": f"Your order is {last_message['content']}."}
    if not (order := re.search(r"\d{4}", last_message["content"])):
        return {"content": "Which order do you mean?"}
    function = {"name": "look_up", "arguments": json.dumps({"order": order[0]})}
    return {"content": "Let me check.", "tool_calls": [{"id": "1", "type": "function", "function": function}]}


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers["content-length"]))
        reply = {"role": "assistant", **build_reply(json.loads(request)["messages"][-1])}
        usage = {"prompt_tokens": len(request) // 4, "completion_tokens": len(json.dumps(reply)) // 4}
        choice = {"index": 0, "message": reply, "finish_reason": "stop"}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice], "usage": usage}).encode())

    def log_message(self, *_):
        pass


def start_fake_model():
    """Serve in a daemon thread, and return the base URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), ChatHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"
