"""The lower bound: keep-alive sockets and the two checks, with no cache, record, retry or statistics.

It parses only the mock's response format, and is not a general HTTP client.
"""

import asyncio
import csv
import json
import re
import sys
from pathlib import Path
from urllib.parse import urlsplit


async def send_requests(address, rows):
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST {address.path}/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\n"
    passed = 0
    for row in rows:
        message = {"role": "user", "content": f"Answer briefly: {row['question']}"}
        body = json.dumps({"model": "mock", "messages": [message]})
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        length = re.search(rb"Content-Length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
        text = json.loads(await reader.readexactly(int(length)))["choices"][0]["message"]["content"]
        passed += "answer" in text and bool(re.search("[0-9]+", text))
    writer.close()
    return passed


async def main(url, concurrency, rows):
    shared = iter(rows)
    workers = [send_requests(urlsplit(url), shared) for _ in range(min(concurrency, len(rows)))]
    print(sum(await asyncio.gather(*workers)), "passed")


with Path("cases.csv").open(newline="") as file:
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), list(csv.DictReader(file))))
