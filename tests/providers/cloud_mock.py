"""One mock for Gemini, Vertex, Bedrock and Azure, and for the endpoints that issue their tokens."""

import datetime
import itertools
import json
import time

from support.server import MockResponse, make_chat_response, make_chat_tool_calls

TOKEN_PREFIX = "issued/token+"
VERDICT = json.dumps({"reason": "It is fine.", "verdict": "pass"})


def make_gemini_response(*parts, finish_reason="STOP"):
    candidate = {"content": {"role": "model", "parts": list(parts)}, "finishReason": finish_reason}
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5}
    return MockResponse(body={"candidates": [candidate], "usageMetadata": usage})


def make_bedrock_response(*blocks, stop_reason="end_turn"):
    output = {"message": {"role": "assistant", "content": list(blocks)}}
    usage = {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}
    return MockResponse(body={"output": output, "stopReason": stop_reason, "usage": usage})


class CloudMock:
    """A handler for `MockServer`. The model calls `weather` twice if it can, and otherwise says "yes"."""

    def __init__(self):
        self.model_requests, self.issued_tokens = [], []
        self.token_lifetime_s = 3600
        self.token_response = self.model_response = None
        """Overrides. `model_response` is a function of the request."""
        self._serial_numbers = itertools.count()

    def __call__(self, request):
        if request.path.startswith("/token"):
            return self.token_response or self._issue_token()
        self.model_requests.append(request)
        return self.model_response(request) if self.model_response else self._answer_prompt(request)

    def _issue_token(self):
        token = f"{TOKEN_PREFIX}{next(self._serial_numbers):08}"
        self.issued_tokens.append(token)
        expires_at = int(time.time()) + self.token_lifetime_s
        oauth = {"access_token": token, "token_type": "Bearer", "expires_in": self.token_lifetime_s}
        aws = {
            "AccessKeyId": "fake-access-key-id",
            "SecretAccessKey": "fake-secret-access-key",
            "Token": token,
            "Expiration": datetime.datetime.fromtimestamp(expires_at, datetime.UTC).isoformat(),
        }
        return MockResponse(body=oauth | aws | {"expires_on": expires_at})

    def _answer_prompt(self, request):
        body = request.body.decode()
        text = VERDICT if "verdict" in body else "no" if "rude" in body else "yes"
        cities = ["Oslo", "Rome"] if '"weather"' in body and "rain" not in body else []
        if request.path.endswith(":generateContent"):
            parts = [{"functionCall": {"name": "weather", "args": {"city": city}}} for city in cities]
            first, *others = parts or [{"text": text}]
            return make_gemini_response(first | {"thoughtSignature": "c2lnbmVk"}, *others)
        if request.path.endswith("/converse"):
            reasoning = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "signed"}}}
            blocks = [
                {"toolUse": {"toolUseId": city, "name": "weather", "input": {"city": city}}}
                for city in cities
            ]
            stop_reason = "tool_use" if blocks else "end_turn"
            return make_bedrock_response(reasoning, *blocks or [{"text": text}], stop_reason=stop_reason)
        calls = [("weather", {"city": city}) for city in cities]
        return make_chat_tool_calls(*calls) if calls else make_chat_response(text)
