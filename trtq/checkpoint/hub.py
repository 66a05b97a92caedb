"""Checkpoints on the Hugging Face Hub.

Every request runs on a worker thread, because it may block or back off for minutes.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils
from pydantic import ValidationError

from trtq.checkpoint.folder import SIDE_FILES, Checkpoint, read_configs
from trtq.checkpoint.tensors import MAX_HEADER_BYTES, list_shards, read_tensors
from trtq.core.findings import Findings
from trtq.core.schema import Schema
from trtq.errors import TrtqError
from trtq.util.messages import brief
from trtq.util.progress import Update, silent
from trtq.util.threads import Workers, in_thread

FIRST_RANGE_BYTES = 2**18  # holds the header of a shard with about 2,000 tensors
_TIMEOUT_SECONDS = 60
_MEGABYTE = 10**6


class _File(Schema):
    rfilename: str
    size: int | None = None  # a mirror may leave it out


class _Listing(Schema):
    private: bool | None = True
    gated: bool | str | None = False
    siblings: list[_File]


@contextmanager
def _explained(repo: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise TrtqError(
            f"{repo} is gated. Accept its licence on huggingface.co, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise TrtqError(
            f"{repo} has no revision {brief(revision)}. Set `revision` to one of its branches, "
            "tags or commits."
        ) from None
    except ValidationError:
        raise TrtqError(
            f"The Hugging Face Hub's list of the files of {repo} is unreadable. "
            "Check HF_ENDPOINT and any proxy."
        ) from None
    except (errors.HFValidationError, errors.HTTPError, OSError) as error:
        raise TrtqError(_failure(f"{repo} at {revision}" if revision else repo, error)) from None


def _failure(repo: str, error: Exception) -> str:
    # `hf_hub_download` wraps the Hub's answer in an error about its own cache.
    answers = (e for e in (error, error.__cause__) if isinstance(e, errors.HfHubHTTPError))
    status = next((answer.response.status_code for answer in answers), None)
    if status == 429:
        return (
            f"The Hugging Face Hub is limiting requests (HTTP 429), and did not give {repo}. "
            "Try again in a few minutes; `hf auth login` raises the limit."
        )
    if status and status >= 500:
        return (
            f"The Hugging Face Hub has a fault of its own (HTTP {status}), and did not give "
            f"{repo}. Try again later."
        )
    reason = f"HTTP {status}" if status else str(error).strip().split("\n")[0]
    return (
        f"{repo} is not a local path, and the Hugging Face Hub did not give it ({reason}). "
        "Check the spelling and the network; for a private model, run `hf auth login`."
    )


def _hidden_bar(note: Callable[[int, int], None]) -> type[utils.tqdm]:
    """A progress bar for the Hub's client that draws nothing. `note` gets its count and total."""

    class Bar(utils.tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            note(int(self.n), int(self.total or 0))

    return Bar


class Repository:
    """One revision of a Hub model. Without a network, it is what the local Hub cache holds."""

    def __init__(self, repo: str, revision: str | None = None) -> None:
        self.repo, self._revision = repo, revision
        self.is_public = False  # until the Hub says so
        bar = _hidden_bar(lambda count, size: None)
        with _explained(repo, revision):
            config = in_thread(
                lambda: hub.hf_hub_download(repo, "config.json", revision=revision, tqdm_class=bar)
            )
        self.folder = Path(config).parent
        self.commit = self.folder.name  # every later request names it, since a branch may move
        # The plan says whether the tokenizer loads, so it is fetched with the configs.
        self._download(SIDE_FILES, silent)

    @property
    def files(self) -> list[str]:
        return sorted(self._files)

    @functools.cached_property
    def _files(self) -> dict[str, int | None]:
        """The size of each file at the top of the repository."""
        cached = {path.name: path.stat().st_size for path in self.folder.iterdir() if path.exists()}
        # A config.json alone would pass for an unquantized model.
        has_weights = any(name.endswith(".safetensors") for name in cached)
        with _explained(self.repo, self._revision):
            try:
                return in_thread(lambda: self._list_files(wait_for_network=not has_weights))
            except (errors.OfflineModeIsEnabled, errors.HTTPError, ConnectionError):
                if not has_weights or not cached.keys() >= set(self._shards(cached)):
                    raise
                return dict(cached)

    def _list_files(self, *, wait_for_network: bool) -> dict[str, int | None]:
        """`model_info` sends the same request, but never retries it."""
        options: dict[str, Any] = {} if wait_for_network else {"retry_on_exceptions": ()}
        response = utils.http_backoff(
            "GET",
            f"{constants.ENDPOINT}/api/models/{self.repo}/revision/{self.commit}",
            params={"blobs": True},
            headers=utils.build_hf_headers(),
            timeout=_TIMEOUT_SECONDS,
            **options,
        )
        hub.hf_raise_for_status(response)
        listing = _Listing.model_validate_json(response.content)
        self.is_public = not (listing.private or listing.gated)
        return {f.rfilename: f.size for f in listing.siblings if "/" not in f.rfilename}

    def _shards(self, files: Collection[str]) -> list[str]:
        return list_shards(self.folder, files, Findings())[0]

    def _download(self, names: Sequence[str], update: Update) -> None:
        received = {n: 0 for n in names if n in self._files and not (self.folder / n).exists()}
        sizes = {name: self._files[name] or 0 for name in received}

        def get(name: str) -> None:
            def note(count: int, size: int) -> None:
                sizes[name] = sizes[name] or size
                # Xet has two bars for one file: what was received, and what was written.
                received[name] = min(max(received[name], count), sizes[name])
                done, total = (sum(each.values()) // _MEGABYTE for each in (received, sizes))
                update("downloading megabytes", done, total)

            bar = _hidden_bar(note)
            hub.hf_hub_download(self.repo, name, revision=self.commit, tqdm_class=bar)

        with _explained(self.repo, self._revision):
            Workers(4).map(get, received)

    def has_weights_locally(self) -> bool:
        shards = self._shards(self._files)
        return bool(shards) and all((self.folder / shard).exists() for shard in shards)

    def download(self, update: Update = silent) -> Path:
        """Fetch the safetensors, and never code or pickles."""
        self._download(self._shards(self._files), update)
        return self.folder

    def read_headers(self, update: Update = silent) -> Checkpoint:
        """Read the configs, and each shard's header by range request."""
        checkpoint = read_configs(self.folder, self.files)
        findings = checkpoint.findings
        with _explained(self.repo, self._revision), findings.catching():
            shards = [shard for shard in self._shards(self._files) if shard in self._files]
            starts: dict[str, tuple[bytes, int]] = {}

            def read(shard: str) -> None:
                starts[shard] = self._header(shard)
                update("reading headers", len(starts), len(shards))

            Workers(8).map(read, shards)
            checkpoint.tensors = read_tensors(
                self.folder,
                self._files,
                lambda shard, count: (starts[shard][0][:count], starts[shard][1]),
                findings,
                local=False,
            )
        return checkpoint

    def _header(self, shard: str) -> tuple[bytes, int]:
        """The start of a shard, with all of its header; and the shard's size."""
        url = hub.hf_hub_url(self.repo, shard, revision=self.commit)
        size = self._files[shard] or hub.get_hf_file_metadata(url, retry_on_errors=True).size
        if size is None:
            raise TrtqError(
                f"The Hugging Face Hub gave no size for {shard} of {self.repo}. "
                "Check HF_ENDPOINT and any proxy, or download the checkpoint and give its folder."
            )
        start = _first_bytes(url, min(size, FIRST_RANGE_BYTES)) if size else b""
        length = int.from_bytes(start[:8], "little")
        if length <= MAX_HEADER_BYTES and len(start) < 8 + length <= size:
            start = _first_bytes(url, 8 + length)
        return start, size


def _first_bytes(url: str, count: int) -> bytes:
    headers = utils.build_hf_headers() | {"range": f"bytes=0-{count - 1}"}
    with utils.http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as reply:
        hub.hf_raise_for_status(reply)
        data = bytearray()
        for chunk in reply.iter_bytes():  # a server may ignore the range
            data += chunk
            if len(data) >= count:
                break
        return bytes(data[:count])
