"""Two-step agents that call the mock through each HTTP library, and from threads and tasks."""

import asyncio
import atexit
import contextlib
import json
import os
import queue
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import aiohttp
import httpx2
import urllib3

URL, KEY = f"{os.environ['MOCK_URL']}/v1/chat/completions", "literal-key-0123456789abcdef"
HEADERS = {"authorization": f"Bearer {KEY}"}
client, pool_manager = httpx2.Client(headers=HEADERS), urllib3.PoolManager(maxsize=64)
executor, thread_pool, jobs = ThreadPoolExecutor(4), ThreadPool(2), queue.SimpleQueue()
atexit.register(thread_pool.terminate)
worker_lock, worker_tasks = threading.Lock(), []
batch, semaphore, running_labels = [], asyncio.Semaphore(2), set()


def list_bodies(label, **fields):
    messages = [{"role": "system", "content": "You track orders."}, {"role": "user", "content": f"<{label}>"}]
    result = {"role": "tool", "tool_call_id": "call_1", "content": "status=shipped"}
    body = {"model": "mock", "tools": [{"type": "function"}], **fields}
    return [body | {"messages": messages}, body | {"messages": [*messages, result]}]


def read_text(body):
    return body["choices"][0]["message"]["content"]


def join_deltas(lines):
    choices = [json.loads(line[5:])["choices"] for line in lines if line.startswith("data: {")]
    return "".join(choice[0]["delta"].get("content", "") for choice in choices if choice)


def with_httpx(label):
    client.post(URL.replace("chat/completions", "messages/search"), json={"query": "not a model call"})
    return [read_text(client.post(URL, json=body).raise_for_status().json()) for body in list_bodies(label)][
        -1
    ]


def with_urllib3(label):
    return [read_text(pool_manager.request("POST", URL, json=body).json()) for body in list_bodies(label)][-1]


def with_urllib3_stream(label):
    for body in list_bodies(label, stream=True):
        response = pool_manager.request("POST", URL, json=body, preload_content=False)
        text = b"".join(response.stream(decode_content=True)).decode()
    return join_deltas(text.splitlines())


async def with_httpx_stream(label):
    async with httpx2.AsyncClient(verify=False) as async_client:
        for body in list_bodies(label, stream=True):
            async with async_client.stream("POST", URL, json=body) as response:
                lines = [line async for line in response.aiter_lines()]
    return join_deltas(lines)


async def with_aiohttp(label):
    async with aiohttp.ClientSession() as session:
        for body in list_bodies(label):
            async with session.post(URL, json=body) as response:
                text = read_text(await response.json())
    return text


async def with_aiohttp_stream(label):
    async with aiohttp.ClientSession() as session:
        for body in list_bodies(label, stream=True):
            async with session.post(URL, json=body) as response:
                lines = [line.decode() async for line in response.content]
    return join_deltas(lines)


def abandon_httpx(label):
    with client.stream("POST", URL, json=list_bodies(label, stream=True)[1]) as response:
        return next(filter(None, (join_deltas([line]) for line in response.iter_lines())))


def abandon_urllib3(label):
    response = pool_manager.request(
        "POST", URL, json=list_bodies(label, stream=True)[1], preload_content=False
    )
    return next(filter(None, (join_deltas(chunk.decode().splitlines()) for chunk in response.stream())))[:5]


async def abandon_aiohttp(label):
    body = list_bodies(label, stream=True)[1]
    async with aiohttp.ClientSession() as session, session.post(URL, json=body) as response:
        async for line in response.content:
            if text := join_deltas([line.decode()]):
                return text
    return None


def in_shared_executor(label):
    return executor.submit(with_httpx, label).result()


def in_shared_thread_pool(label):
    return thread_pool.map(with_httpx, [label])[0]


def in_own_thread(label):
    future = Future()
    threading.Thread(target=lambda: future.set_result(with_httpx(label))).start()
    return future.result()


async def in_own_task(label):
    return await asyncio.create_task(with_aiohttp(label))


def serve_jobs():
    while True:
        label, future = jobs.get()
        future.set_result(with_httpx(label))


def in_worker_thread(label):
    if worker_lock.acquire(blocking=False):
        threading.Thread(target=serve_jobs, daemon=True).start()
    jobs.put((label, future := Future()))
    return future.result()


async def submit_job(label, serve_queue):
    if not worker_tasks:
        job_queue = asyncio.Queue()
        worker_tasks.append((job_queue, asyncio.create_task(serve_queue(job_queue))))
    # A reply through a queue is not a future's result, so only the worker's lifetime reveals it.
    worker_tasks[0][0].put_nowait((label, replies := asyncio.Queue()))
    return await replies.get()


async def run_job(label, replies):
    replies.put_nowait(await with_aiohttp(label))


async def in_worker_task(label):
    async def serve_queue(job_queue):
        while True:
            await run_job(*await job_queue.get())

    return await submit_job(label, serve_queue)


async def in_task_of_worker_task(label):
    async def serve_queue(job_queue):
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(run_job(*await job_queue.get()))

    return await submit_job(label, serve_queue)


async def in_thread_of_worker_task(label):
    async def serve_queue(job_queue):
        while True:
            label, replies = await job_queue.get()
            replies.put_nowait(await asyncio.to_thread(with_httpx, label))

    return await submit_job(label, serve_queue)


async def in_short_lived_batcher(label):
    async def flush_batch():
        labels, futures = zip(*batch, strict=True)
        for future, text in zip(futures, await asyncio.gather(*map(with_aiohttp, labels)), strict=True):
            future.set_result(text)

    batch.append((label, future := asyncio.get_running_loop().create_future()))
    if len(batch) == 6:
        worker_tasks.append(asyncio.create_task(flush_batch()))
    return await future


def in_short_lived_thread(label):
    def flush_batch():
        texts = [with_httpx(label) for label, _ in batch]
        for (_, future), text in zip(batch, texts, strict=True):
            future.set_result(text)

    with worker_lock:
        batch.append((label, future := Future()))
        if len(batch) == 6:
            threading.Thread(target=flush_batch).start()
    return future.result()


async def under_shared_semaphore(label):
    async def call_model():
        async with semaphore:
            return await with_aiohttp(label)

    return (await asyncio.gather(call_model()))[0]


def partly_in_worker_thread(label):
    in_worker_thread(label)
    return read_text(client.post(URL, json=list_bodies(label)[1]).json())


def with_reported_usage(label):
    last_body = [client.post(URL, json=body).json() for body in list_bodies(label)][-1]
    return {"output": read_text(last_body), "usage": last_body["usage"]}


def with_reported_cost(label):
    text = with_httpx(label)
    if "crash" in label:
        raise KeyError("the order is missing")
    return {"output": text, "cost_usd": 0.01}


def check_with_model(output, context=None):
    return bool(with_httpx("check"))


def drop_answer(label):
    with_httpx(label)
    return ""


def echo_earlier_tool_calls(request):
    with_httpx("turn")
    return f"earlier calls: {sum(len(message.tool_calls) for message in request.messages)}"


async def after_refused_connections(label):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}/v1/chat/completions"
        body = list_bodies(label)[0]
        with contextlib.suppress(httpx2.ConnectError):
            client.post(url, json=body)
        with contextlib.suppress(urllib3.exceptions.MaxRetryError):
            pool_manager.request("POST", url, json=body, retries=0)
        with contextlib.suppress(aiohttp.ClientConnectorError):
            async with aiohttp.ClientSession() as session:
                await session.post(url, json=body)
    return await with_aiohttp(label)


async def count_running_trials(label):
    running_labels.add(label)
    await asyncio.sleep(0.05)
    async with aiohttp.ClientSession() as session, session.post(URL, json=list_bodies(label)[1]):
        running_count = len(running_labels)
    running_labels.remove(label)
    return f"Shipped: {running_count}"


def without_model(label):
    return f"Shipped: {label}"


def crash(label):
    with_httpx(label)
    raise KeyError("the order is missing")


def leak_credentials(label):
    tool = {
        "type": "mcp",
        "server_url": "https://mcp.example/path-secret",
        "headers": {"x-a": "header-secret"},
    }
    body = list_bodies(label)[0] | {"tools": [tool], "mcp_servers": [{"authorization_token": "body-secret"}]}
    raise RuntimeError(client.post(f"{URL}?key=query-secret-0123456789", json=body).text)


def converse_at_length(label):
    messages = [{"role": "user", "content": f"<{label}>"}]
    for index in range(40):
        messages.append({"role": "user", "content": f"{index} " + "word " * 1000})
        client.post(URL, json={"model": "mock", "messages": messages})
    return f"Shipped: {label}"


def run_agent(request):
    return globals()[request.vars["agent"]](request.vars["name"])
