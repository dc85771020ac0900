"""A hash of 32 bits that serves Python's ints and tensors of int64 alike."""

from __future__ import annotations

from typing import Any

LOW_32 = 0xFFFFFFFF
# Chris Wellons's hash prospector found this mix. Its factors keep each product within int64.
FACTORS = 0x21F0AAAD, 0x735A2D97


def mixed(bits: Any) -> Any:
    bits = bits & LOW_32
    bits = (bits ^ (bits >> 16)) * FACTORS[0] & LOW_32
    bits = (bits ^ (bits >> 15)) * FACTORS[1] & LOW_32
    return bits ^ (bits >> 15)


def key_of(numbers: list[Any]) -> Any:
    key = 0
    for number in numbers:
        key = mixed(mixed(key + 1) ^ (number & LOW_32)) ^ ((number >> 32) & LOW_32)
    return mixed(key)
