"""The one error that users are meant to see, and the kinds of it that trtq acts on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class TrtqError(Exception):
    """A fault in the input or the build. The message names the cause and the remedy."""


class NoRoomError(TrtqError):
    """Too little memory or disk is free."""


class KernelsError(TrtqError):
    """The chosen `target.kernels` does not work on the target, and another one may."""


def lacks_memory(message: str) -> bool:
    """Whether TensorRT, the CUDA driver or torch says so here. None has a type for it."""
    return bool(re.search(r"out.?of.?memory|insufficient (?:device )?memory", message, re.I))


@contextmanager
def as_kernels_error() -> Iterator[None]:
    """A failure in this block is that of the kind of kernels, unless it is for lack of room."""
    try:
        yield
    except NoRoomError:
        raise
    except TrtqError as error:
        raise KernelsError(str(error)) from None
