"""The dashboard and the admin port."""

import os
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from seawall._config.values import Section

TOKEN_VARIABLE = "SEAWALL_ADMIN_TOKEN"
_SHORTEST = 16


def checked_token(token: str) -> str:
    token = token.strip()
    if len(token) < _SHORTEST or not (token.isascii() and token.isprintable()) or " " in token:
        raise ValueError(f"a token is at least {_SHORTEST} ASCII characters, with no spaces")
    return token


def _secret(token: SecretStr) -> SecretStr:
    return SecretStr(checked_token(token.get_secret_value()))


class Admin(Section):
    """The `[admin]` table."""

    token: Annotated[SecretStr, AfterValidator(_secret)] | None = None

    def secret(self) -> str | None:
        """The token: this table's, or else the environment's. Raises ValueError for a weak one."""
        if self.token is not None:
            return self.token.get_secret_value()
        if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
            return None
        try:
            return checked_token(token)
        except ValueError as error:
            raise ValueError(f"{TOKEN_VARIABLE}: {error}") from None
