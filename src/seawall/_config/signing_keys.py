"""Reads the public keys that check JSON Web Tokens. A key that is no use raises ValueError."""

import json
from typing import Any

from seawall._extras import needs_extra

with needs_extra("jwt"):
    import jwt

_MAX_KEYS = 100

#: Each key with its id. A key that has none is tried for any token.
Keys = list[tuple[str | None, Any]]


def keys_in_jwks(document: Any) -> Keys:
    try:
        keys = jwt.PyJWKSet.from_dict(document).keys
    except (jwt.PyJWTError, TypeError, AttributeError) as error:
        raise ValueError("not a JWKS") from error
    usable = [(k.key_id, k.key) for k in keys if k.key_type != "oct" and k.public_key_use != "enc"]
    if not usable:
        raise ValueError("no public signing key")
    return usable[:_MAX_KEYS]


def keys_in_file(content: bytes, algorithm: str) -> Keys:
    try:
        if content.lstrip().startswith(b"{"):
            return keys_in_jwks(json.loads(content))
        key = jwt.get_algorithm_by_name(algorithm).prepare_key(content)
        if hasattr(key, "verify"):
            return [(None, key)]
    except (jwt.PyJWTError, ValueError, TypeError):
        pass
    raise ValueError(f"`key` holds neither a PEM public key for {algorithm} nor a JWKS")
