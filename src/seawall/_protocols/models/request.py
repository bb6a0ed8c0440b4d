"""A caller's request to a model provider, and what one peer is sent for it."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from seawall._engine.api import is_label
from seawall._protocols.models import anthropic, gemini, openai
from seawall._protocols.models.dialect import Dialect
from seawall._protocols.models.fields import Json, at, dumps, text

#: For each protocol: the dialects by how their paths end, and the one for any other path.
_DIALECTS: dict[str, tuple[dict[str, Dialect], Dialect]] = {
    "openai": ({"/completions": openai.Chat(), "/responses": openai.Responses()}, openai.OpenAI()),
    "anthropic": (
        dict.fromkeys(("/messages", ":rawpredict", ":streamrawpredict"), anthropic.Messages()),
        anthropic.Anthropic(),
    ),
    "gemini": (
        dict.fromkeys((":generatecontent", ":streamgeneratecontent"), gemini.GenerateContent()),
        gemini.Gemini(),
    ),
}
#: Other posts that store nothing and read nothing stored, but for what their bodies refer to.
_COMPUTES = (
    *("/embeddings", "/moderations", "/rerank", "/count_tokens", "/responses/input_tokens"),
    *("/images/generations", "/audio/speech", "/audio/transcriptions", "/audio/translations"),
    *(":counttokens", ":embedcontent", ":batchembedcontents"),
)
#: Gemini and Azure name the model in the path.
_MODEL_IN_PATH = re.compile(r"/(?:models|deployments)/([^/:]+)(?=[/:])")
_DEPLOYMENT = re.compile(r"\A(?:/openai)?/deployments/[^/]+")
_FILES = re.compile(r"(?:/openai)?(?:/v\d\w*)?/files")
_VERSION = re.compile(r"/v\d\w*(?=/)")


def plain_dialect(protocol: str) -> Dialect:
    """For an error that belongs to no request in particular."""
    return _DIALECTS[protocol][1]


class ModelRequest:
    """One request, which every attempt of its call reads and none changes.

    Args:
        path: What follows the peer's base URL, percent-encoded and without the query.
        data: `body` parsed, if it is JSON.
        write: Turns `data` back into bytes.

    Attributes:
        model: The one that the caller named.
        streams: Whether the caller asked for the answer as events.
        computes: It is a generation, or another post that only works on what it is given.
    """

    def __init__(
        self,
        protocol: str,
        method: str,
        path: str,
        body: bytes,
        data: object,
        write: Callable[[Any], bytes] = dumps,
    ) -> None:
        self.method, self.path, self.body, self._write = method, path, body, write
        self.data: Json = data if isinstance(data, dict) else {}
        # Some servers ignore case and a last slash, so neither may hide a generation.
        self.route = route = unquote(path).lower().rstrip("/")
        by_ending, self.dialect = _DIALECTS[protocol]
        for ending, dialect in by_ending.items() if method == "POST" else ():
            if route.endswith(ending):
                self.dialect = dialect
        self.computes = self.dialect.generates or (method == "POST" and route.endswith(_COMPUTES))
        self._in_path = _MODEL_IN_PATH.search(path) if self.computes else None
        model = unquote(self._in_path[1]) if self._in_path else text(self.data, "model")
        self.model = model if is_label(model) else None
        asked = self.data.get("stream") or route.endswith(":streamgeneratecontent")
        self.streams = self.dialect.generates and bool(asked)

    @property
    def size(self) -> int:
        """In bytes, with any images and files that the body holds."""
        return len(self.body)

    @property
    def output_cap(self) -> int | None:
        """The most tokens that all candidates together may have. None if the caller set none."""
        return self.dialect.output_cap(self.data) * self.dialect.candidates(self.data) or None

    @property
    def repeatable(self) -> bool:
        if self.computes:
            return not self.dialect.has_effects(self.data)
        return self.method in ("GET", "HEAD")

    @cached_property
    def references(self) -> list[str]:
        """The ids of responses, files and the like that the provider is to look up."""
        return list(dict.fromkeys(self.dialect.references(self.data)))

    @property
    def lacks_usage(self) -> bool:
        """Whether the answer will report no usage unless it is asked to."""
        asked = at(self.data, "stream_options", "include_usage")
        return self.streams and self.dialect.name == "chat" and not asked

    @property
    def comes_whole(self) -> bool:
        """Whether the answer is sure to be one JSON document."""
        return not self.streams if self.dialect.generates else "embed" in self.route

    @property
    def uploads(self) -> bool:
        """Whether it stores a file, whose id the answer gives."""
        return self.method == "POST" and _FILES.fullmatch(self.route) is not None

    @property
    def may_list(self) -> bool:
        """Whether a streamed answer may be one JSON list, as Gemini's is without `alt=sse`."""
        return self.dialect.protocol == "gemini"

    def mentions(self, words: str) -> bool:
        """Whether the request holds these lower-case words, however it escapes them."""
        return words in self.route or words.encode() in self._write(self.data).lower()

    def model_at(self, replacement: str | None) -> str | None:
        """What a peer is asked for, given its dependency's `model`."""
        return replacement if replacement and self.dialect.generates else self.model

    def path_at(self, base: str, replacement: str | None) -> str:
        """The whole path at a peer whose own is `base`."""
        base, path, found = base.rstrip("/"), self.path, self._in_path
        if found and replacement and self.dialect.generates:
            name = quote(replacement.removeprefix("models/"), safe="@")
            path = path[: found.start(1)] + name + path[found.end(1) :]
        if base.endswith("/v1") or "/deployments/" in base:
            path = _DEPLOYMENT.sub("", path, 1) if found else path
        # People end a base URL with the version whether or not their SDK adds it.
        if (version := _VERSION.match(path)) and base.endswith(version[0]):
            path = path[version.end() :]
        return base + path

    def body_with(self, replacement: str | None, changes: Json) -> bytes:
        """The body with other top-level fields, and asking for the dependency's `model`."""
        model = self.model_at(replacement)
        if model != self.model and (self._in_path is None or "model" in self.data):
            changes = changes | {"model": model}
        if not changes or not self.data:
            return self.body
        if self.data.keys().isdisjoint(changes):  # Writing a long prompt again costs far more.
            return b"%b,%b" % (self.body.rstrip()[:-1], dumps(changes)[1:])
        return self._write(self.data | changes)
