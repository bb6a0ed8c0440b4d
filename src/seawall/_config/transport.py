"""How to reach a dependency's peers: credentials and TLS."""

import os
import re
import ssl
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from seawall._config.plan import BudgetLimits
from seawall._config.values import ConfigPath, OneOrMany, Section, Url

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_FRAMING = frozenset({"connection", "content-length", "transfer-encoding", "upgrade", "te"})


def _header_name(name: str) -> str:
    name = name.strip().lower()
    if not _TOKEN.fullmatch(name):
        raise ValueError('expected the name of an HTTP header, such as "Authorization"')
    if name in _FRAMING:
        raise ValueError(f"the HTTP client sets {name} itself")
    return name


def _header_value(secret: SecretStr) -> SecretStr:
    value = secret.get_secret_value().strip()
    if not (value.isascii() and value.isprintable()):
        raise ValueError("a header value must be one line of ASCII text")
    return SecretStr(value)


HeaderName = Annotated[str, AfterValidator(_header_name)]
Headers = dict[HeaderName, Annotated[SecretStr, AfterValidator(_header_value)]]


class PeerTls(Section):
    """TLS towards peers. `ca` replaces the system's roots; `cert` is a client certificate."""

    ca: ConfigPath | None = None
    cert: ConfigPath | None = None
    #: May be left out when the `cert` file holds the key as well.
    key: ConfigPath | None = None

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.key is not None and self.cert is None:
            raise ValueError("`key` needs `cert`")
        self.context()
        return self

    def context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca)
        except OSError as error:
            raise ValueError(f"cannot load the CA file {self.ca}: {error.strerror}") from None
        if self.cert is not None:
            load_identity(context, self.cert, self.key)
        return context


def load_identity(
    context: ssl.SSLContext, cert: os.PathLike[str], key: os.PathLike[str] | None
) -> None:
    """Load a certificate and its key, or raise ValueError. Never prompts for a password."""
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        files = f"{cert} and {key}" if key else str(cert)
        raise ValueError(
            f"cannot load a PEM certificate and its unencrypted key from {files}: {error.strerror}"
        ) from None


class Transport(Section):
    """The keys of a dependency that say how its peers are reached."""

    #: Sent to every peer.
    headers: Headers = Field(default_factory=dict)
    #: Sent to one peer, by its URL, over `headers`.
    peer_headers: dict[Url, Headers] = Field(default_factory=dict)
    #: The caller's credential headers that the gateway passes on. It drops the others.
    forward_credentials: Annotated[tuple[HeaderName, ...], OneOrMany] = ()
    tls: PeerTls | None = None
    #: The most that a request through the gateway may spend, whatever its own budget says.
    budget: BudgetLimits = Field(default_factory=BudgetLimits)

    def headers_for(self, peer_url: str) -> dict[str, str]:
        """The headers for one peer, with lower-case names and their secrets revealed."""
        merged = dict(self.headers)
        for url, own in self.peer_headers.items():
            if url.rstrip("/") == peer_url.rstrip("/"):
                merged.update(own)
        return {name: value.get_secret_value() for name, value in merged.items()}

    def ssl_context(self) -> ssl.SSLContext | None:
        """A new context from `tls`, or None where the client's default will do."""
        return None if self.tls is None else self.tls.context()
