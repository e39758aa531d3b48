"""Users and their credentials: passwords, rate-limited login sessions and per-project API keys."""

import contextlib
import hashlib
import re
import secrets
import threading
import unicodedata
from typing import Literal, Self, get_args

from argon2 import PasswordHasher
from argon2.exceptions import VerifyMismatchError
from msgspec import Struct
from sqlalchemy import Connection, delete, func, insert, select, update

from errorbar.errors import InputError
from errorbar.records.server_api import ACCESS_SCOPES, AccessScope
from errorbar.server.storage.database import AnyRow, ServerDatabase, format_timestamp, get_unix_time
from errorbar.server.storage.errors import ConflictError, ForbiddenError, NotFoundError, TooManyRequestsError
from errorbar.server.storage.projects import ServerProject
from errorbar.server.storage.tables import attempts, keys, projects, sessions, users

Role = Literal["viewer", "member", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)

MIN_PASSWORD_LENGTH, MAX_PASSWORD_LENGTH = 12, 200

_USER_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9._@+-]{0,99}")
_HASHER = PasswordHasher()
# Each hash takes 64 MiB.
_HASHING_SEMAPHORE = threading.Semaphore(2)


class UserAccount(Struct, frozen=True):
    id: int
    name: str
    role: Role
    disabled: bool

    @classmethod
    def from_row(cls, row: AnyRow) -> Self:
        return cls(row.id, row.name, row.role, row.disabled)

    def has_role(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


class AccountRepository:
    def __init__(self, database: ServerDatabase) -> None:
        self._database = database

    def list_users(self) -> list[UserAccount]:
        return list(map(UserAccount.from_row, self._database.fetch_all(select(users).order_by(users.c.name))))

    def get_by_name(self, name: str) -> UserAccount:
        if row := self._database.fetch_one(select(users).where(users.c.name == normalize_user_name(name))):
            return UserAccount.from_row(row)
        raise NotFoundError(f"There is no account {name!r}.")

    def add(self, name: str, role: str, password: str) -> None:
        if not _USER_NAME_PATTERN.fullmatch(name := normalize_user_name(name)):
            raise InputError(
                "A name must be up to 100 letters, digits and . _ @ + -, such as an email address."
            )
        values = {
            "name": name,
            "role": _validate_role(role),
            "password_hash": _hash_new_password(password),
            "disabled": False,
        }
        with self._database.begin_write() as connection:
            if connection.scalar(select(users.c.id).where(users.c.name == name)):
                raise ConflictError(f"There is already an account {name!r}.")
            connection.execute(insert(users).values(values))

    def set_role(self, user: UserAccount, role: str) -> None:
        with self._database.begin_write() as connection:
            _update_user(connection, user, role=_validate_role(role))

    def set_disabled(self, user: UserAccount, disabled: bool) -> None:
        with self._database.begin_write() as connection:
            _update_user(connection, user, disabled=disabled)
            _delete_user_sessions(connection, user)

    def set_password(self, user: UserAccount, password: str) -> None:
        """Change the password and end the user's sessions. API keys remain valid."""
        password_hash = _hash_new_password(password)
        with self._database.begin_write() as connection:
            connection.execute(update(users).where(users.c.id == user.id).values(password_hash=password_hash))
            _delete_user_sessions(connection, user)


def normalize_user_name(name: str) -> str:
    return name.strip().lower()


def verify_password(password: str, password_hash: str | None) -> bool:
    """Verify `password`. Hash it even if `password_hash` is `None`, so timing does not reveal user names."""
    with _HASHING_SEMAPHORE, contextlib.suppress(VerifyMismatchError):
        if password_hash is not None:
            return _HASHER.verify(password_hash, _normalize_password(password))
        _HASHER.hash(_normalize_password(password))
    return False


def _hash_new_password(password: str) -> str:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise InputError(
            f"A password must be from {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters long."
        )
    with _HASHING_SEMAPHORE:
        return _HASHER.hash(_normalize_password(password))


def _normalize_password(password: str) -> str:
    """Apply NFKC normalization, since keyboards encode accented characters differently."""
    return unicodedata.normalize("NFKC", password)


def _validate_role(role: str) -> str:
    if role not in ROLES:
        raise InputError(f"The role must be one of {', '.join(ROLES)}, not {role!r}.")
    return role


def _update_user(connection: Connection, user: UserAccount, **values: object) -> None:
    admins = select(users.c.id).where(users.c.role == "admin", ~users.c.disabled)
    had_admin = connection.scalar(admins)
    connection.execute(update(users).where(users.c.id == user.id).values(values))
    if had_admin and not connection.scalar(admins):
        raise ConflictError(f"The account {user.name!r} is the only admin. Create another admin first.")


def _delete_user_sessions(connection: Connection, user: UserAccount) -> None:
    connection.execute(delete(sessions).where(sessions.c.user_id == user.id))


SESSION_LIFETIME_S = 14 * 86_400
LOGIN_WINDOW_S = 15 * 60

_MAX_ATTEMPTS_PER_NAME_AND_ADDRESS, _MAX_ATTEMPTS_PER_NAME_OR_ADDRESS = 5, 50


class SessionRepository:
    def __init__(self, database: ServerDatabase) -> None:
        self._database = database

    def sign_in(self, name: str, password: str, address: str) -> str:
        """Verify the credentials, create a session and return its token."""
        user, token = self.verify_credentials(name, password, address), generate_token()
        with self._database.begin_write() as connection:
            connection.execute(
                insert(sessions).values(
                    token_hash=hash_token(token),
                    user_id=user.id,
                    expires=get_unix_time() + SESSION_LIFETIME_S,
                )
            )
        return token

    def verify_credentials(self, name: str, password: str, address: str) -> UserAccount:
        # The name is hashed, since users sometimes type their password in the name field.
        name_hash = hash_token(normalize_user_name(name))
        by_name, by_address = attempts.c.name == name_hash, attempts.c.address == address
        limits = (
            (by_name & by_address, _MAX_ATTEMPTS_PER_NAME_AND_ADDRESS),
            (by_name, _MAX_ATTEMPTS_PER_NAME_OR_ADDRESS),
            (by_address, _MAX_ATTEMPTS_PER_NAME_OR_ADDRESS),
        )
        # Record the attempt before verifying it, so that concurrent attempts cannot exceed the limit.
        with self._database.begin_write() as connection:
            for condition, max_attempts in limits:
                if (
                    connection.execute(
                        select(func.count()).where(
                            condition, attempts.c.at > get_unix_time() - LOGIN_WINDOW_S
                        )
                    ).scalar_one()
                    >= max_attempts
                ):
                    raise TooManyRequestsError(
                        f"Too many wrong passwords. Try again in {LOGIN_WINDOW_S // 60} minutes."
                    )
            connection.execute(insert(attempts).values(name=name_hash, address=address, at=get_unix_time()))
        row = self._database.fetch_one(
            select(users).where(users.c.name == normalize_user_name(name), ~users.c.disabled)
        )
        if not verify_password(password, row.password_hash if row else None) or row is None:
            raise ForbiddenError("The name or the password is wrong.")
        with self._database.begin_write() as connection:
            connection.execute(delete(attempts).where(by_name, by_address))
        return UserAccount.from_row(row)

    def find_user(self, token: str) -> UserAccount | None:
        is_active = (
            sessions.c.token_hash == hash_token(token),
            sessions.c.expires > get_unix_time(),
            ~users.c.disabled,
        )
        row = self._database.fetch_one(select(users).join(sessions).where(*is_active))
        return UserAccount.from_row(row) if row else None

    def sign_out(self, token: str) -> None:
        with self._database.begin_write() as connection:
            connection.execute(delete(sessions).where(sessions.c.token_hash == hash_token(token)))

    def drop_expired(self) -> None:
        with self._database.begin_write() as connection:
            connection.execute(delete(sessions).where(sessions.c.expires <= get_unix_time()))
            connection.execute(delete(attempts).where(attempts.c.at <= get_unix_time() - LOGIN_WINDOW_S))


_MAX_KEY_NAME_LENGTH = 100
_KEYS_WITH_OWNERS = keys.join(users).join(projects)


class ApiPrincipal(Struct, frozen=True):
    user: UserAccount
    project: ServerProject
    scope: AccessScope


class ApiKeyListing(Struct, frozen=True):
    id: int
    name: str
    key_suffix: str
    scope: AccessScope
    created_at: str
    user: str
    project: str


class ApiKeyRepository:
    def __init__(self, database: ServerDatabase) -> None:
        self._database = database

    def add(self, user: UserAccount, project: ServerProject, scope: str, name: str) -> str:
        """Create an API key and return it. Only its hash is stored, so it cannot be retrieved later."""
        if scope not in ACCESS_SCOPES:
            raise InputError(f"A key's scope must be one of {', '.join(ACCESS_SCOPES)}, not {scope!r}.")
        if scope != "read" and not user.has_role("member"):
            raise ForbiddenError("A viewer can create only keys with the read scope.")
        if not 0 < len(name := name.strip()) <= _MAX_KEY_NAME_LENGTH:
            raise InputError(f"A key's name must have from 1 to {_MAX_KEY_NAME_LENGTH} characters.")
        key = f"errorbar_{generate_token()}"
        values = {
            "key_hash": hash_token(key),
            "ending": key[-4:],
            "name": name,
            "scope": scope,
            "made": get_unix_time(),
        }
        with self._database.begin_write() as connection:
            connection.execute(
                insert(keys).values(user_id=user.id, project_id=project.id, revoked=False, **values)
            )
        return key

    def authenticate_key(self, key: str) -> ApiPrincipal | None:
        query = select(users, keys.c.scope, keys.c.project_id, projects.c.name.label("project"))
        is_active = keys.c.key_hash == hash_token(key), ~keys.c.revoked, ~users.c.disabled
        if (row := self._database.fetch_one(query.select_from(_KEYS_WITH_OWNERS).where(*is_active))) is None:
            return None
        user = UserAccount.from_row(row)
        return ApiPrincipal(
            user, ServerProject(row.project_id, row.project), row.scope if user.has_role("member") else "read"
        )

    def list_visible_keys(self, user: UserAccount) -> list[ApiKeyListing]:
        """List the active keys of `user`, or of all users if `user` is an admin."""
        query = select(keys, users.c.name.label("user"), projects.c.name.label("project")).select_from(
            _KEYS_WITH_OWNERS
        )
        query = query if user.has_role("admin") else query.where(keys.c.user_id == user.id)
        return [
            ApiKeyListing(
                row.id, row.name, row.ending, row.scope, format_timestamp(row.made), row.user, row.project
            )
            for row in self._database.fetch_all(query.where(~keys.c.revoked).order_by(keys.c.id.desc()))
        ]

    def revoke(self, user: UserAccount, key_id: str) -> None:
        if key_id not in {str(listing.id) for listing in self.list_visible_keys(user)}:
            raise NotFoundError(f"The account {user.name!r} has no key with the id {key_id!r}.")
        with self._database.begin_write() as connection:
            connection.execute(update(keys).where(keys.c.id == int(key_id)).values(revoked=True))


def generate_token() -> str:
    return secrets.token_hex(24)


def hash_token(token: str) -> str:
    """Hash `token` with SHA-256. A random token has enough entropy to need no slow password hash."""
    return hashlib.sha256(token.encode()).hexdigest()
