"""Highlights Python, and the C++ or CUDA in its strings."""

import re
from collections.abc import Iterator
from typing import Any

from pygments.lexers import CudaLexer, PythonLexer
from pygments.token import Error, String, Text

_QUOTES = '"""'


class PythonWithNativeCode(PythonLexer):
    """A string in triple quotes that has an `#include` line or a kernel is native code."""

    def get_tokens_unprocessed(self, text: str, *_: Any) -> Iterator[tuple[int, Any, str]]:
        inside: list[tuple[int, Any, str]] | None = None
        for token in super().get_tokens_unprocessed(text):
            is_quote = token[1] in String and token[2] == _QUOTES
            if token[1] in String.Doc and token[2].endswith(_QUOTES):  # comes in one piece
                start, body = token[0] + len(_QUOTES), token[2][len(_QUOTES) : -len(_QUOTES)]
                yield token[0], token[1], _QUOTES
                yield from _string([(start, token[1], body)])
                yield start + len(body), token[1], _QUOTES
            elif is_quote:
                yield from _string(inside or [])
                inside = [] if inside is None else None
                yield token
            elif inside is None:
                yield token
            else:
                inside.append(token)
        yield from inside or []


def _string(tokens: list[tuple[int, Any, str]]) -> Iterator[tuple[int, Any, str]]:
    text = "".join(value for _, _, value in tokens)
    if not re.search(r"^(#include|__global__ |__device__ )", text, re.M):
        yield from tokens
        return
    for index, kind, value in CudaLexer().get_tokens_unprocessed(text):
        yield tokens[0][0] + index, Text if kind is Error else kind, value
