"""Run trials on the workers of a Dask cluster.

Each trial runs entirely in one worker process, so its workspace, turns and secrets stay there. State that the
whole run shares stays on the client: the plan, the run file, the cache and the limits. The worker process
requests a permit before each call, so the client tracks every call.

Only `worker_pool` and `worker_proxy` import Dask.
"""
