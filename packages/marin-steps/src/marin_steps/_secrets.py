"""Keeping the passwords and tokens in URLs out of records, logs and messages."""

import hashlib
import json
import re
import traceback
from typing import Any

# Punctuation at the end belongs to the sentence around a URL.
_URL = re.compile(r"(?<![a-z0-9+])([a-z][a-z0-9+]{0,20})://([^\s\"<>\\]*[^\s\"<>\\.,:;')\]])", re.IGNORECASE)
_USER = re.compile(r"[^/?#]*@")
_PASSWORD_WITH_SLASH = re.compile(r"[^/?#:@\[]*:(?!\d*/)[^@]*@")
_WEB_SCHEMES = "http", "https", "ftp", "ws", "wss"
_NAME_OF_SECRET = re.compile(r"token|key|sig|secret|pass|auth|cred", re.IGNORECASE)


def without_secrets(url: str) -> str:
    """The URL without its user, password and query. In a longer text, every URL loses them."""
    return _URL.sub(lambda match: _split(match)[0], url) if "://" in url else url


def secrets_in(text: str) -> list[str]:
    """The logins in its URLs, and those fields of their queries that are named like secrets."""
    found = []
    for _, login, query in map(_split, _URL.finditer(text)):
        found += [login, *(field for field in query.split("&") if _NAME_OF_SECRET.search(field.partition("=")[0]))]
    return [secret for secret in found if secret]


def masked(config: Any) -> Any:
    """A canonical config in which a hash stands for each URL's secrets, so that different URLs stay different."""

    def mask(match: re.Match[str]) -> str:
        public = _split(match)[0]
        return public if public == match[0] else f"{public}#{hashlib.sha256(match[0].encode()).hexdigest()[:12]}"

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: walk(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(walk, value))
        return _URL.sub(mask, value) if isinstance(value, str) else value

    return walk(config) if "://" in json.dumps(config) else config


def safe_cause(error: BaseException | None) -> BaseException | None:
    """The error, to raise another from, unless its traceback would print a secret."""
    text = "".join(traceback.format_exception(error)) if error else ""
    return error if without_secrets(text) == text else None


def _split(url: re.Match[str]) -> tuple[str, str, str]:
    """What may be shown, the login and the query."""
    scheme, rest = url.groups()
    is_web = scheme.lower().endswith(_WEB_SCHEMES)
    user = _USER.match(rest) or _PASSWORD_WITH_SLASH.match(rest)
    # Elsewhere NAME@ is no login, as in abfs://container@account, and ? is a wildcard.
    login = user[0] if user and (is_web or ":" in user[0]) else ""
    path, mark, query = rest.removeprefix(login).partition("?")
    if is_web or "=" in query:
        return f"{scheme}://{path}", login, query
    return f"{scheme}://{path}{mark}{query}", login, ""
