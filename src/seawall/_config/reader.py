"""Reads TOML files and dicts into settings: encodings, `${ENV}` references and defaults."""

import codecs
import logging
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from seawall._config.mcp import server_table
from seawall._config.problems import ConfigError, Problem, problems_of
from seawall._config.root import Config

MAX_FILE_BYTES = 4 * 2**20
MAX_NESTING = 64

_Model = TypeVar("_Model", bound=BaseModel)
_Path = tuple[str | int, ...]
_REFERENCE = re.compile(r"\$(\$)?\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
_LINE = re.compile(r"at line (\d+)")
_CELL_SKIPS = ("cell", "peers")
#: Tables that replace their default whole: half of one schema over half of another is neither.
_WHOLE = ("schema",)


def load_config(path: str | os.PathLike[str]) -> Config:
    """The configuration in a TOML file. Raises `ConfigError`."""
    file = Path(path).expanduser()
    if not (data := read_toml(file)):
        logging.getLogger("seawall").warning("%s is empty, so all settings are the defaults", file)
    return config_from(data, file)


def config_from(data: Mapping[str, Any], file: Path | None) -> Config:
    """For what was read from `file`, if from any, with a command's flags laid over it."""
    if file is None:
        return parse_config(data, source="the command line")
    config = parse_config(data, source=str(file), folder=file.absolute().parent)
    config._path = file.absolute()
    return config


def parse_config(
    data: Mapping[str, Any], *, source: str = "config", folder: Path | None = None
) -> Config:
    """The configuration in a dict with the file's keys. Raises `ConfigError`."""
    if not isinstance(data, Mapping):
        cause = "expected a dict of settings; Seawall.load(path) reads a file"
        raise ConfigError(source, [Problem((), cause)])
    problems: list[Problem] = []
    plain = expand_env(data, (), problems)
    if problems:
        raise ConfigError(source, problems)
    try:
        config = validate(Config, _with_defaults(plain), source=source, folder=folder)
    except ConfigError as error:
        raise ConfigError(source, _first_sightings(error.problems)) from None
    if conflicts := list(config.conflicts()):
        raise ConfigError(source, conflicts)
    return config


def validate(
    model: type[_Model], data: object, *, source: str, folder: Path | None = None
) -> _Model:
    """`data` as a `model`, or a `ConfigError` in plain words."""
    try:
        return model.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        raise ConfigError(source, problems_of(error, model)) from None


def read_toml(file: Path) -> dict[str, Any]:
    """A TOML file as editors save it: any line ending, with or without a byte-order mark."""
    text = ""
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            cause = f"the file is larger than {MAX_FILE_BYTES // 2**20} MiB"
        else:
            text = decode(raw)
            return tomllib.loads(text)
    except FileNotFoundError:
        cause = "no such file" + ("" if file.is_absolute() else f" in {file.absolute().parent}")
        cause += "; `seawall init` writes one" if "seawall" in file.name else ""
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        cause = f"line {line} is not UTF-8; save the file as UTF-8"
    except RecursionError:
        cause = f"nested deeper than {MAX_NESTING} levels"
    except ValueError as error:
        cause = f"not valid TOML: {error}{_syntax_hint(text, str(error))}"
    raise ConfigError(str(file), [Problem((), cause)])


def decode(raw: bytes) -> str:
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if wide else "utf-8-sig")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _syntax_hint(text: str, message: str) -> str:
    if '"mcpServers"' in text or (text.lstrip().startswith("{") and '"servers"' in text):
        return "; a client's list of MCP servers goes after --mcp-config"
    found = _LINE.search(message)
    lines = text.rstrip().split("\n")
    line = lines[min(int(found[1]), len(lines)) - 1] if found else lines[-1]
    if re.search("[“”‘’]", line):
        return '; replace curly quotes with plain ones (")'
    if "\N{NO-BREAK SPACE}" in line:
        return "; the line holds a no-break space"
    if re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        return "; write true and false in lower case"
    if re.search(r"=\s*([\d.]+\s*[A-Za-z%]|\$\{|(?!true|false)[A-Za-z])", line):
        return '; text needs quotes, as in wait = "500ms"'
    if re.match(r"\s*[\w.-]+\s*:", line):
        return "; write key = value"
    return ""


def expand_env(value: Any, at: _Path, problems: list[Problem]) -> Any:
    """A copy with `${NAME}` and `${NAME:-default}` filled in. `$${NAME}` stays as text."""

    def fill(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            problems.append(Problem(at, f"the environment variable {name} is not set"))
        return os.environ.get(name, "")

    if len(at) > MAX_NESTING:
        problems.append(Problem(at[:3], f"nested deeper than {MAX_NESTING} levels"))
    elif isinstance(value, str):
        return _REFERENCE.sub(fill, value)
    elif isinstance(value, Mapping):
        return {key: expand_env(item, (*at, str(key)), problems) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        return [expand_env(item, (*at, index), problems) for index, item in enumerate(value)]
    return value


def laid_over(base: Any, own: Any) -> Any:
    if not isinstance(base, dict):
        return own
    if own is True:
        return base
    if not isinstance(own, dict):
        return own
    merged = {k: v if k in _WHOLE else laid_over(base.get(k), v) for k, v in own.items()}
    return base | merged


def _with_defaults(data: dict[str, Any]) -> dict[str, Any]:
    dependencies = data.get("dependency")
    if not isinstance(dependencies, dict):
        return data
    merged = {
        name: laid_over(laid_over(data.get("defaults"), server_table(own, dependencies)), own)
        for name, own in dependencies.items()
    }
    for name, settings in merged.items():
        own = dependencies[name]
        inherits = isinstance(own, dict) and "fallback" not in own
        if inherits and settings.get("fallback") == name:
            del settings["fallback"]  # Everyone's default fallback is not its own.
        if isinstance(settings, dict) and isinstance(settings.get("cell"), dict):
            shared = {key: value for key, value in settings.items() if key not in _CELL_SKIPS}
            settings["cell"] = {n: laid_over(shared, own) for n, own in settings["cell"].items()}
    return data | {"dependency": merged}


def _first_sightings(problems: tuple[Problem, ...]) -> list[Problem]:
    """Leaves out the copies of a fault that dependencies and cells inherit."""
    keys = {problem.at for problem in problems}

    def inherited(at: _Path) -> bool:
        if at[:1] != ("dependency",):
            return False
        in_cell = at[2:3] == ("cell",) and len(at) > 4
        return (*at[:2], *at[4:]) in keys if in_cell else ("defaults", *at[2:]) in keys

    return [problem for problem in problems if not inherited(problem.at)]
