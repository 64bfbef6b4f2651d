"""Reads the API key, base URL and proxies from the environment, for the direct client.

If any setting might mean something different to the SDK, we return None and the SDK's client is used instead.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

_ANTHROPICS_URL = "https://api.anthropic.com"
_UNDERSTOOD = re.compile(r"ANTHROPIC_(API_KEY|AUTH_TOKEN|BASE_URL|(\w+_)?MODEL)")
_KEY = re.compile(r"[!-~]+")
_HOST = r"[a-z0-9][a-z0-9.-]*"
# aiohttp refuses a short or padded address, such as 127.1.
_SERVER = rf"((?![\d.]+(?![\w.-])){_HOST}|(0|[1-9]\d*)(\.(0|[1-9]\d*)){{3}})"
# It sends a proxy's password in Latin-1, and the SDK in UTF-8. They agree on ASCII.
_LOGIN = r"([\w.~-]|%[2-7][\da-fA-F])+"
_BASE_URL = re.compile(rf"https?://{_SERVER}(:(?P<port>[1-9]\d*))?(/[\w~-][\w.~-]*)*/?", re.ASCII)
_PROXY = re.compile(rf"http://({_LOGIN}:{_LOGIN}@)?{_SERVER}(:[1-9]\d{{,3}}|:[1-5]\d{{4}})?/?", re.ASCII)
_EXEMPTION = re.compile(rf"\*|::1|(\*?\.)?{_HOST}|\d+(\.\d+){{3}}/\d+")


@dataclass(frozen=True)
class Proxies:
    """`by_scheme` is from `HTTPS_PROXY` and its like, and `exempt` from `NO_PROXY`."""

    by_scheme: dict[str, str] = field(default_factory=dict, repr=False)
    exempt: tuple[str, ...] = ()

    def for_host(self, scheme: str, host: str) -> str | None:
        proxy = self.by_scheme.get(scheme) or self.by_scheme.get("all")
        return None if not proxy or any(_covers(entry, host) for entry in self.exempt) else proxy


@dataclass(frozen=True)
class DirectSettings:
    """The settings of a direct client."""

    base_url: str
    key: str = field(repr=False)
    proxies: Proxies = field(default_factory=Proxies)


def vendor_token(base_url: str | None) -> str | None:
    """The environment's token, if the base URL is not Anthropic's.

    Given a key too, the SDK would send the key, which is Anthropic's and must not go to another host.
    """
    with suppress(ValueError):
        if (urlsplit(_chosen_url(base_url)).hostname or "").endswith(".anthropic.com"):
            return None
    return os.environ.get("ANTHROPIC_AUTH_TOKEN") or None


def _chosen_url(base_url: str | None) -> str:
    return base_url or os.environ.get("ANTHROPIC_BASE_URL", _ANTHROPICS_URL)


def direct_settings(base_url: str | None = None) -> DirectSettings | None:
    if not all(_UNDERSTOOD.fullmatch(name) for name in os.environ if name.startswith("ANTHROPIC_")):
        return None
    # Given both for Anthropic's host, the SDK warns that the token is not used.
    names = ["ANTHROPIC_AUTH_TOKEN"] if vendor_token(base_url) else ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"]
    keys = [os.environ[name].strip() for name in names if os.environ.get(name)]
    url = _BASE_URL.fullmatch(_chosen_url(base_url))
    if len(keys) != 1 or not _KEY.fullmatch(keys[0]) or not url or int(url["port"] or 0) > 65535:
        return None
    return DirectSettings(url[0], keys[0], proxies) if (proxies := _plain_proxies()) else None


def _plain_proxies() -> Proxies | None:
    from urllib.request import getproxies

    found = getproxies()
    given = {scheme: url for scheme in ("http", "https", "all") if (url := found.get(scheme))}
    by_scheme = {scheme: url if "://" in url else f"http://{url}" for scheme, url in given.items()}
    exempt = tuple(filter(None, map(str.strip, found.get("no", "").lower().split(",")))) if given else ()
    is_plain = all(map(_PROXY.fullmatch, by_scheme.values())) and all(map(_EXEMPTION.fullmatch, exempt))
    return Proxies(by_scheme, exempt) if is_plain else None


def _covers(entry: str, host: str) -> bool:
    """Whether a `NO_PROXY` entry matches a host. A name also matches its subdomains. ".name" matches only those."""
    try:
        return entry == "*" or ip_address(host) in ip_network(entry, strict=False)
    except ValueError:
        name = entry.removeprefix("*")
        return host == name or (name != "localhost" and host.endswith(f".{name.removeprefix('.')}"))
