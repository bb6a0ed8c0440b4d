from pathlib import Path

import pytest
from pydantic import ValidationError

from seawall._config.store import Fleet, RedisUrl, SqliteUrl, StoreUrl
from seawall._config.values import Section


class Settings(Section):
    store: StoreUrl | None = None


def read(text):
    return Settings.model_validate({"store": text}, context={"folder": Path("/etc/app")})


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("sqlite:///seawall.db", SqliteUrl(Path("/etc/app/seawall.db"))),
        (" SQLite://my state/s.db ", SqliteUrl(Path("/etc/app/my state/s.db"))),
        ("sqlite:////var/s.db", SqliteUrl(Path("/var/s.db"))),
        ("redis://cache", RedisUrl("cache")),
        ("valkey://[::1]:7000/3?prefix=prod", RedisUrl("::1", 7000, 3, prefix="prod")),
        ("redis://me:p%40ss@cache/", RedisUrl("cache", username="me", password="p@ss")),
        ("redis://:a/b?c#d@e@cache", RedisUrl("cache", password="a/b?c#d@e")),
        ("redis://pw@cache", RedisUrl("cache", password="pw")),
        ("rediss://cache?ssl_ca_certs=ca", RedisUrl("cache", tls=True, ca=Path("/etc/app/ca"))),
    ],
)
def test_urls_as_people_type_them(text, meaning):
    assert read(text).store == meaning


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seawall.db", "sqlite:///seawall.db"),
        (5, "sqlite:///seawall.db"),
        ("postgres://me:hunter2@db", "redis://"),
        ("sqlite:///:memory:", "name a file"),
        ("redis://me:hunter2", "a host and an optional port"),
        ("redis://:hunter2@", "a host and an optional port"),
        ("redis://:hunter2@cache/main", "database number"),
        ("redis://cache?password=hunter2", "the options of a Redis URL"),
        ("redis://cache?prefix={hunter2}", "`prefix` takes"),
        ("redis://:hunter2@cache?ca=ca.pem", "need TLS"),
    ],
)
def test_a_bad_url_is_explained_without_quoting_it(text, cause):
    with pytest.raises(ValidationError, match=cause) as caught:
        read(text)
    assert "hunter2" not in str(caught.value)


def test_the_password_is_in_no_text_form():
    settings = read("rediss://me:hunter2@cache")
    assert str(settings.store) == "rediss://cache:6379/0"
    assert "hunter2" not in f"{settings!r} {settings.model_dump()} {settings.model_dump_json()}"


def test_fleet_settings_take_units():
    fleet = Fleet(lease="2 s", retention="7d")
    assert (fleet.lease, fleet.retention) == (2, 7 * 86400)
