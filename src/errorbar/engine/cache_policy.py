"""Decide which responses come from the cache, and compute their keys."""

from hashlib import blake2b
from typing import Protocol

from msgspec.structs import replace

from errorbar.engine.redaction import redact_record
from errorbar.errors import InputError
from errorbar.records.digest import compute_digest, encode_canonical_json
from errorbar.records.exchange import Request, Response
from errorbar.records.settings import RunOptions
from errorbar.store import CachedResponse, SqliteResponseCache
from errorbar.suite import Case, ConfiguredSystem, LoadedSuite, SecretRegistry, Variant


class RemoteCache(Protocol):
    """A shared cache that is queried after a miss in the local cache."""

    async def get(self, key: bytes) -> CachedResponse | None: ...

    def put(self, key: bytes, entry: CachedResponse) -> None: ...


class ResponseCache:
    """One system's view of the cache. Without a cache, every lookup misses and nothing is stored."""

    def __init__(
        self,
        system: ConfiguredSystem,
        cache: SqliteResponseCache | None,
        remote_cache: RemoteCache | None,
        secrets: SecretRegistry,
        *,
        allow_reads: bool,
    ) -> None:
        self._cache = cache if system.cacheable else None
        self._remote_cache = remote_cache
        self.can_read = allow_reads and self._cache is not None
        self.can_read_remote = self.can_read and remote_cache is not None
        self._secrets = secrets
        self._config_hash = blake2b(encode_canonical_json(system.config), digest_size=16)

    def compute_key(self, prepared: bytes, namespace: str) -> bytes:
        """Return the cache key of the `prepared` request. `namespace` separates identical requests."""
        key = self._config_hash.copy()
        key.update(f"{len(namespace)}:{namespace}".encode())
        key.update(prepared)
        return key.digest()

    def get_local(self, key: bytes) -> CachedResponse | None:
        return self._cache.get(key) if self._cache and self.can_read else None

    async def fetch_remote(self, key: bytes) -> CachedResponse | None:
        """Return the remote cache's entry for `key`, and copy it to the local cache."""
        assert self._cache
        assert self._remote_cache
        if entry := await self._remote_cache.get(key):
            self._cache.put(key, entry)
        return entry

    async def get(self, key: bytes) -> CachedResponse | None:
        """Return the entry for `key` from the local cache, or else from the remote cache."""
        entry = self.get_local(key)
        return await self.fetch_remote(key) if entry is None and self.can_read_remote else entry

    async def get_failed_attempts(self, key: bytes) -> int:
        """Return the failed attempts of earlier runs in which the request with `key` got no response."""
        record = await self.get(_derive_failure_key(key)) if self.can_read else None
        return record.failed_attempts if record else 0

    def put_failed_attempts(self, key: bytes, count: int) -> None:
        """Store `count` as the number of failed attempts of the request with `key`.

        Without this count, repeating a cached run would resample only its errors, until all of them
        succeeded.
        """
        self.put(_derive_failure_key(key), CachedResponse(Response(""), None, count))

    def put(self, key: bytes, entry: CachedResponse) -> None:
        # A redacted response could grade differently from the original, so it is not cached.
        if self._cache and not self._secrets.may_contain_secret(entry.response):
            if entry.trace and self._secrets.may_contain_secret(entry.trace):
                entry = replace(entry, trace=redact_record(entry.trace, self._secrets))
            self._cache.put(key, entry)
            if self._remote_cache:
                self._remote_cache.put(key, entry)


def _derive_failure_key(key: bytes) -> bytes:
    return blake2b(key, digest_size=len(key), person=b"failed attempts").digest()


class CachePolicy:
    """A run's cache policy. It renders every request, so an invalid one is reported before any call."""

    def __init__(
        self,
        suite: LoadedSuite,
        options: RunOptions,
        cache: SqliteResponseCache | None,
        remote_cache: RemoteCache | None = None,
    ) -> None:
        if options.cache == "only" and not options.grader_cache:
            raise InputError("--cache-only makes no call, and --no-grader-cache needs one. Choose one.")
        self.offline = options.cache == "only"
        # A provider's or a judge's model can change under the same name, and a gate must detect that.
        is_gated = (
            options.against is not None
            or options.recording is not None
            or options.confirms is not None
            or suite.gate.min_pass_rate is not None
            or suite.gate.strict
        )
        bypass_cache = is_gated and options.cache is None
        self.by_variant = {
            variant.name: ResponseCache(
                variant.source, cache, remote_cache, suite.secrets, allow_reads=not bypass_cache
            )
            for variant in suite.variants
            if isinstance(variant.source, ConfiguredSystem)
        }
        self.by_role = {
            role: ResponseCache(
                system,
                cache,
                remote_cache,
                suite.secrets,
                allow_reads=options.grader_cache and not bypass_cache,
            )
            for role, system in suite.judges.items()
        }
        self._duplicate_indexes: dict[tuple[str, str], int] = {}
        request_counts: dict[bytes, int] = {}
        for case in suite.cases:
            for variant in suite.variants:
                prepared = _prepare_request(variant, case, suite.seed)
                if prepared is not None:
                    key = self.by_variant[variant.name].compute_key(prepared, "")
                    if duplicate_count := request_counts.get(key, 0):
                        self._duplicate_indexes[variant.name, case.id] = duplicate_count
                    request_counts[key] = duplicate_count + 1

    def get_namespace(self, variant: Variant, case: Case, trial_index: int) -> str:
        """Return a trial's cache namespace, so that cases or variants with equal requests share no entry."""
        namespace = f"{trial_index}.{self._duplicate_indexes.get((variant.name, case.id), 0)}"
        if (
            case.turns
            and isinstance(variant.source, ConfiguredSystem)
            and not variant.source.provider.is_model
        ):
            # Replaying the first turns of an edited conversation would skip the state that they create.
            namespace += compute_digest(
                encode_canonical_json([turn.user for turn in variant.get_follow_up_turns(case)])
            )
        return namespace

    def count_hits(
        self, variant: Variant, system: ConfiguredSystem, case: Case, trial_count: int, seed: int | None
    ) -> int:
        """Count the trials of `case` whose first request has a cached response."""
        indexes = range(trial_count if self.by_variant[variant.name].can_read else 0)
        return sum(
            self.is_cached(variant, system, case, variant.build_request(case, index, seed))
            for index in indexes
        )

    def is_cached(self, variant: Variant, system: ConfiguredSystem, case: Case, request: Request) -> bool:
        """Return whether the local cache has a response to `request`."""
        cache, namespace = self.by_variant[variant.name], self.get_namespace(variant, case, request.trial)
        return (
            cache.can_read
            and cache.get_local(cache.compute_key(system.provider.prepare(request), namespace)) is not None
        )


def _prepare_request(variant: Variant, case: Case, seed: int | None) -> bytes | None:
    location = variant.prompt.location if variant.prompt.templates else case.location
    try:
        request = variant.build_request(case, 0, seed)
        if not isinstance(variant.source, ConfiguredSystem):
            return None
        if request.tools or case.tool_results:
            location = case.location
            checked_tool_names = (
                name for assertion in case.all_assertions for name in assertion.check.get_tool_names()
            )
            variant.tool_registry.validate_case(case.tool_results, case.vars, checked_tool_names)
        location = variant.source.location
        if variant.source.provider.is_model and not request.messages:
            raise ValueError("a model needs a prompt. Add 'prompts', or give the case a var called 'input'.")
        return variant.source.provider.prepare(request)
    except ValueError as error:
        raise location.make_error(f"{error} (Case {case.id!r}, {case.location}.)") from None
