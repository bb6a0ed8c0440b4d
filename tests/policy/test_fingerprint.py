"""Stored holds and keys name fingerprints, so those of ordinary inputs never change."""

import hashlib
import random
import time
import unicodedata
from dataclasses import dataclass
from enum import Enum
from types import MappingProxyType

import pytest
from pydantic import BaseModel, SecretStr

from seawall._policy.fingerprint import fingerprint

#: Letters with marks, Hangul in parts, vowel signs that join, and compatibility forms.
CLUSTERS = [
    *("a", " ", "\n", "e\u0301", "o\u0315\u0300\u0323", "\u1100\u1161\u11a8", "\uac00\u11a8", "漢"),
    *("\u0b15\u0b47\u0b3e", "\uff76\uff9e", "\u0f40\u0f73", "\ufb01", "\u3131\u314f", "\u00a8"),
    "z" + "\u0315\u0300" * 15,
]


@dataclass
class Order:
    lines: list


def test_text_in_pieces_is_normalised_as_it_would_be_whole():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(rng.sample(CLUSTERS, 3), k=rng.randrange(200)))
        whole = " ".join(unicodedata.normalize("NFKC", text).split()).encode()
        expected = hashlib.blake2b(whole, digest_size=16, person=b"text").hexdigest()
        assert fingerprint(text) == expected


@pytest.mark.parametrize(
    ("value", "loose", "exact"),
    [
        (
            {"q": " e\u0301  x", "n": [1.0, 2.5, None, b"\xff"], "messageId": "m"},
            "c4d22ae08c6e74b37d08f7742eeba518",
            "2e67e12638fa4e0d0b3c8e7c3a25c71e",
        ),
        (
            Order([{"sku": n} for n in range(3000)]),
            "fd07f23446b25ca53c69d4289997a847",
            "fd07f23446b25ca53c69d4289997a847",
        ),
        (
            "漢字、かな。" * 15_000,
            "c9a19ab083079da5d105d94e9a0ccf66",
            "c9a19ab083079da5d105d94e9a0ccf66",
        ),
    ],
    ids=["small", "many parts", "long text"],
)
def test_fingerprints_are_those_of_the_first_release(value, loose, exact):
    assert (fingerprint(value), fingerprint(value, exact=True)) == (loose, exact)


@pytest.mark.parametrize("exact", [False, True])
def test_a_very_large_input_is_told_apart_by_any_part_but_not_by_key_order(exact):
    def of(last, **fields):
        return fingerprint(fields | {"order": Order([*range(20_000), last])}, exact=exact)

    assert of(b"x", a=1, b=2) == of(b"x", b=2, a=1)
    assert len({of(b"x"), of(b"y"), of("x"), of({1: 1, "a": 2}), of({1: 2, "a": 2})}) == 5


def test_a_very_large_input_costs_far_less_than_a_walk_through_it():
    def cost(**how):
        value, before = [{} for _ in range(100_000)], time.thread_time()
        fingerprint(value, **how)
        return time.thread_time() - before

    assert 4 * min(cost() for _ in range(3)) < cost(bounded=False)


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda size: "a" * size, 1_000_000),
        (lambda size: "é" * size, 125_000),
        (lambda size: [None] * size, 10_000),
        (lambda size: dict.fromkeys(range(size)), 5_000),
        (lambda size: "\ufdfa" * size, 6_944),
    ],
    ids=["ASCII", "other text", "list", "mapping", "text that grows"],
)
def test_the_size_from_which_an_input_is_very_large_never_changes(make, most):
    for size, is_walked in ((most, True), (most + 1, False)):
        assert (fingerprint(make(size)) == fingerprint(make(size), bounded=False)) is is_walked


class Cabin(Enum):
    FIRST = "first"


class Login(BaseModel):
    cabin: Cabin
    password: SecretStr


@pytest.mark.parametrize("padding", ["", "a" * 2_000_000], ids=["small", "very large"])
def test_models_enums_and_secrets_go_by_what_they_hold(padding):
    plain = {"cabin": "first", "password": "one"}
    forms = [plain, MappingProxyType(plain), Login(**plain), Login(cabin="first", password="two")]
    marks = [fingerprint([form, padding]) for form in forms]
    assert marks[0] == marks[1] == marks[2] != marks[3]


def test_order_matters_in_a_list_and_not_in_a_set():
    assert fingerprint({0, 8}) == fingerprint({8, 0})
    assert fingerprint([0, 8]) != fingerprint([8, 0])
