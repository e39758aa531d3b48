"""Recognize the URLs of model APIs, without loading any parser."""

import re

MODEL_PATH = re.compile(
    r"(?:/model/(?P<bedrock_model>.+)/(?P<bedrock>converse|invoke)(?:-stream|-with-response-stream)?"
    r"|/(?P<google_model>[^/:]+)(?::|%3A)"
    r"(?P<google>(?:g|streamG)enerateContent|(?:r|streamR)awPredict|embedContent|batchEmbedContents)"
    r"|/(?P<resource>chat/completions|completions|responses|messages|embeddings))/?$"
)


def is_model_url(method: str, url: str) -> bool:
    """Return whether a request may be a model call. Its body decides."""
    return method.upper() == "POST" and MODEL_PATH.search(url.partition("?")[0]) is not None
