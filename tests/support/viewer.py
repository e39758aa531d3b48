"""A real viewer process, and an HTML parser that extracts a page's text and elements."""

import http.client
from html.parser import HTMLParser
from urllib.parse import urlsplit


class ParsedPage(HTMLParser):
    def __init__(self, source, status=200, headers=None):
        super().__init__()
        self.source, self.status, self.headers = source, status, headers
        self.elements, self._text_chunks = [], []
        self.feed(source)
        self.text = " ".join("".join(self._text_chunks).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem not in ("script", "style"):
            self._text_chunks.append(data)

    @property
    def links(self):
        return [attributes["href"] for tag, attributes in self.elements if tag == "a"]

    @property
    def rows(self):
        return sum(tag == "tr" and "data-kinds" in attributes for tag, attributes in self.elements)


class ViewerProcess:
    def __init__(self, process):
        self.process = process
        self.address = process.stdout.readline().strip()
        assert self.address, process.stderr.read()
        self.port = urlsplit(self.address).port

    def get(self, path, method="GET", body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request(method, path.partition("#")[0], body, headers)
            response = connection.getresponse()
            return ParsedPage(response.read().decode(), response.status, response.headers)
        finally:
            connection.close()
