"""A dataset on the Hub, at a pinned revision. Files are downloaded whole, as they are needed.

A file is deleted once it is read. Files and row groups come in a shuffled order, always the same,
because datasets are often sorted by crawl.
"""

import posixpath
import random
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from clanker.console.log import format_bytes, log
from clanker.data.folder import Split
from clanker.errors import UsageError
from clanker.hub_client.client import hub_api
from clanker.hub_client.downloads import download_dataset_file
from clanker.hub_client.failures import is_transient, status_of
from clanker.hub_client.retries import retrying
from clanker.prep.file_scan import FileScan
from clanker.prep.formats import KNOWN_SUFFIXES, read_file, suffix_of
from clanker.prep.sources import Document, Source
from clanker.prep.specs import parse_hub

_SPLITS = {"train": ("train",), "val": ("validation", "valid", "val", "dev", "test")}


class HubSource(Source):
    spread_sample = False

    def __init__(
        self, spec: str, split: Split, revision: str | None, scratch: Path, deadline: float
    ) -> None:
        self._api, self._deadline = hub_api(deadline), deadline
        self._repo, asked_revision, config = parse_hub(spec)
        self._scratch = scratch / self._repo / split
        self._downloads: dict[int, Future[Path]] = {}

        def look_up() -> tuple[str, str, dict[str, int]]:
            sha = self._api.dataset_info(self._repo, revision=revision or asked_revision).sha
            split_name, names = _data_files(self._repo, config, sha, split)
            return sha, split_name, self._sizes(names, sha)

        self.revision, split_name, sizes = self._call_hub(look_up, f"Looking up {spec}")
        names = sorted(sizes)
        random.Random(0).shuffle(names)
        super().__init__(spec, names, [sizes[name] for name in names])
        self.split = split_name

    def documents(self, part: int, scan: FileScan) -> Iterator[Document]:
        self.prefetch(part)
        return read_file(self._downloads[part].result(), scan, shuffle=True)

    def prefetch(self, part: int) -> None:
        if part < len(self.names) and part not in self._downloads:
            future = self._downloads[part] = Future()
            # A daemon, so that no exit waits for a file that turned out not to be needed.
            threading.Thread(target=self._download_into, args=(part, future), daemon=True).start()

    def release(self, part: int) -> None:
        self._downloads.pop(part, None)
        (self._scratch / self.names[part]).unlink(missing_ok=True)

    def scratch_bytes(self) -> int:
        return sum(sorted(self.sizes_bytes)[-2:])

    def _download_into(self, part: int, future: Future[Path]) -> None:
        name, size_bytes = self.names[part], self.sizes_bytes[part]
        log.info("Downloading %s (%s).", name, format_bytes(size_bytes))
        try:
            where = (self._repo, name, self.revision, self._scratch)
            future.set_result(download_dataset_file(*where, size_bytes, self._deadline))
        except Exception as error:
            future.set_exception(error)

    def _sizes(self, names: list[str], sha: str) -> dict[str, int]:
        sizes = {}
        for folder in sorted({posixpath.dirname(name) for name in names}):
            tree = self._api.list_repo_tree(self._repo, folder, revision=sha, repo_type="dataset")
            sizes.update({entry.path: getattr(entry, "size", 0) for entry in tree})
        return {name: sizes[name] for name in names}

    def _call_hub(self, action: Any, what: str) -> Any:
        try:
            return retrying(action, what)
        except OSError as error:
            if status_of(error) is None and type(error).__name__ != "DatasetNotFoundError":
                raise
            if "gated" in f"{type(error).__name__} {error}".lower().replace("or gated", ""):
                raise UsageError(
                    f"The dataset {self._repo} is gated. Accept its terms at "
                    f"https://huggingface.co/datasets/{self._repo}, then run `hf auth login` "
                    "or set HF_TOKEN."
                ) from None
            raise UsageError(
                f"The Hub has no dataset {self._repo} at that revision, or none that you may read. "
                "Check the name; for a private one, run `hf auth login` or set HF_TOKEN."
            ) from None


def _data_files(repo: str, config: str | None, sha: str, split: Split) -> tuple[str, list[str]]:
    """The dataset's own name for the split, and its files."""
    import datasets

    datasets.disable_progress_bars()
    try:
        files = datasets.load_dataset_builder(repo, config, revision=sha).config.data_files
    except (ValueError, RuntimeError, datasets.exceptions.DataFilesNotFoundError) as error:
        if is_transient(error):
            raise
        raise UsageError(
            f"The dataset {repo} cannot be used: {error}\nA config is named as hf:{repo}:CONFIG."
        ) from None
    usable = [name for name in _SPLITS[split] if name in files]
    if not usable and split == "train" and len(files) == 1:
        usable = list(files)
    if not usable:
        raise UsageError(f"{repo} has no {_SPLITS[split][0]} split, only {', '.join(files)}.")
    names = [str(url).split(f"@{sha}/", 1)[1] for url in files[usable[0]]]
    for name in names:
        if suffix_of(name) not in KNOWN_SUFFIXES:
            raise UsageError(f"{repo} holds {name}, which is not a kind of text that prep reads.")
    return str(usable[0]), names
