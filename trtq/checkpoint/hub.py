"""Checkpoints on the Hugging Face Hub."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors, utils

from trtq.checkpoint.folder import CONFIG_FILES, TOKENIZER_FILES, Checkpoint, read_configs
from trtq.checkpoint.tensors import MAX_HEADER_BYTES, list_shards, read_tensors
from trtq.errors import TrtqError
from trtq.findings import Findings


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise TrtqError(
            f"{repo} is gated. Accept its licence on huggingface.co, then run `hf auth login`."
        ) from None
    except (errors.HFValidationError, errors.HTTPError, OSError) as error:
        response = getattr(error, "response", None)
        reason = f"HTTP {response.status_code}" if response else str(error).strip().split("\n")[0]
        raise TrtqError(
            f"{repo} is not a local path, and the Hugging Face Hub did not give it ({reason}). "
            "Check the spelling and the network; for a private model, run `hf auth login`."
        ) from None


class Repository:
    """One revision of a Hub model. Without a network, it is what the local Hub cache holds."""

    def __init__(self, repo: str) -> None:
        self.repo = repo
        with _explained(repo):
            self.folder = Path(hub.hf_hub_download(repo, "config.json")).parent
        self._revision = self.folder.name
        self._download(CONFIG_FILES)

    @functools.cached_property
    def _files(self) -> set[str]:
        with _explained(self.repo):
            try:
                info = hub.model_info(self.repo, revision=self._revision)
            except (errors.OfflineModeIsEnabled, errors.HTTPError, ConnectionError):
                cached = {path.name for path in self.folder.iterdir()}
                if not any(name.endswith(".safetensors") for name in cached):
                    raise  # a config.json alone would pass for an unquantized model
                return cached
        return {file.rfilename for file in info.siblings or () if "/" not in file.rfilename}

    def _download(self, names: Sequence[str]) -> None:
        get = functools.partial(hub.hf_hub_download, self.repo, revision=self._revision)
        wanted = [
            name for name in names if name in self._files and not (self.folder / name).exists()
        ]
        with _explained(self.repo), ThreadPoolExecutor(4) as pool:
            list(pool.map(get, wanted))

    def has_weights_locally(self) -> bool:
        shards, _ = list_shards(self.folder, self._files, Findings())
        return bool(shards) and all((self.folder / shard).exists() for shard in shards)

    def download(self) -> Path:
        """Fetch the tokenizer and the safetensors, and never code or pickles."""
        shards, _ = list_shards(self.folder, self._files, Findings())
        self._download([*TOKENIZER_FILES, *shards])
        return self.folder

    def read_headers(self) -> Checkpoint:
        """The configs, and each shard's header by range request."""
        checkpoint = read_configs(self.folder)
        findings = checkpoint.findings
        with _explained(self.repo), findings.catching():
            shards, _ = list_shards(self.folder, self._files, Findings())
            shards = [shard for shard in shards if shard in self._files]
            with ThreadPoolExecutor(8) as pool:
                starts = dict(zip(shards, pool.map(self._header, shards), strict=True))
            checkpoint.tensors = read_tensors(
                self.folder,
                self._files,
                lambda shard, count: (starts[shard][0][:count], starts[shard][1]),
                findings,
                local=False,
            )
        return checkpoint

    def _header(self, shard: str) -> tuple[bytes, int]:
        start, size = self._range(shard, 64)
        length = int.from_bytes(start[:8], "little")
        return self._range(shard, 8 + length) if length <= MAX_HEADER_BYTES else (start, size)

    def _range(self, shard: str, count: int) -> tuple[bytes, int]:
        url = hub.hf_hub_url(self.repo, shard, revision=self._revision)
        headers = utils.build_hf_headers() | {"range": f"bytes=0-{count - 1}"}
        with hub.get_session().stream("GET", url, headers=headers, timeout=60) as response:
            hub.hf_raise_for_status(response)
            data = bytearray()
            for chunk in response.iter_bytes():  # a server may ignore the range
                data += chunk
                if len(data) >= count:
                    break
            size = response.headers.get("content-range", "").rpartition("/")[2]
            return bytes(data[:count]), int(size or response.headers["content-length"])
