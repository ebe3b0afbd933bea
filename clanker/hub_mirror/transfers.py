"""What a mirror's `Connection` can ask for. This module runs as the child that talks to the Hub."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from clanker.hub_client.client import hub_api
from clanker.hub_client.downloads import download_folder
from clanker.hub_client.egress import note_upload
from clanker.hub_client.worker import serve

_MOST_FILES_A_COMMIT = 100  # as the Hub's documentation advises
_IGNORE_NOTHING = "# This stands in for the repo's .gitignore."


class RepoStore:
    def __init__(self, api: Any, name: str) -> None:
        self._api, self._name = api, name
        self._staged: dict[str, Any] = {}

    def create(self) -> None:
        self._api.create_repo(self._name, private=True, exist_ok=True)

    def list(self) -> dict[str, Any]:
        """Pinned to a commit: after an error, a download by branch would return a stale copy."""
        info = self._api.repo_info(self._name)
        tree = self._api.list_repo_tree(self._name, recursive=True, revision=info.sha)
        files = [entry for entry in tree if hasattr(entry, "size")]
        return {
            "revision": info.sha,
            "public": info.private is False,
            "sizes": {file.path: file.size for file in files},
            "hashes": [file.lfs.sha256 for file in files if file.lfs],
        }

    def download(self, path: str, revision: str, to: str) -> None:
        with _download_scratch(to) as scratch:
            found = self._api.hf_hub_download(
                self._name, path, revision=revision, local_dir=scratch
            )
            shutil.move(found, to)

    def stage(self, path: str, source: str) -> None:
        self._staged |= self._preupload({path: source})
        note_upload(source)

    def commit(self, add: dict[str, str], delete: Any, title: str, revision: str | None) -> None:
        """Too many files become several commits. They keep their order, and deletions come last."""
        from huggingface_hub import CommitOperationDelete

        staged, self._staged = self._staged, {}
        rest = {path: source for path, source in add.items() if path not in staged}
        staged |= self._preupload(rest)
        operations = [staged[path] for path in add]
        for paths in _manifests_first(delete):
            operations += [CommitOperationDelete(path, is_folder=False) for path in paths]
        for start in range(0, len(operations), _MOST_FILES_A_COMMIT):
            batch = operations[start : start + _MOST_FILES_A_COMMIT]
            made = self._api.create_commit(
                self._name, batch, commit_message=title, parent_commit=revision
            )
            revision = made.oid if revision else None
        note_upload(*rest.values())

    def large_files(self) -> Any:
        self._large = {file.file_oid: file for file in self._api.list_lfs_files(self._name)}
        return [(oid, file.filename) for oid, file in self._large.items()]

    def free(self, hashes: Any) -> None:
        self._api.permanently_delete_lfs_files(self._name, [self._large[oid] for oid in hashes])

    def titles(self) -> Any:
        return [commit.title for commit in self._api.list_repo_commits(self._name)]

    def squash(self, title: str) -> None:
        self._api.super_squash_history(self._name, branch="main", commit_message=title)

    def _preupload(self, sources: dict[str, str]) -> dict[str, Any]:
        """By default, the client silently leaves out whatever the repo's .gitignore matches."""
        from huggingface_hub import CommitOperationAdd

        added = {path: CommitOperationAdd(path, source) for path, source in sources.items()}
        self._api.preupload_lfs_files(self._name, added.values(), gitignore_content=_IGNORE_NOTHING)
        return added


class BucketStore:
    """A bucket has no commits. The caller's order of writes is what keeps it sound."""

    def __init__(self, api: Any, name: str) -> None:
        self._api, self._name = api, name
        self._staged: set[str] = set()

    def create(self) -> None:
        self._api.create_bucket(self._name, private=True, exist_ok=True)

    def list(self) -> dict[str, Any]:
        tree = self._api.list_bucket_tree(self._name, recursive=True)
        return {"sizes": {entry.path: entry.size for entry in tree if entry.type == "file"}}

    def download(self, path: str, revision: None, to: str) -> None:
        with _download_scratch(to) as scratch:
            wanted = [(path, scratch / "file")]
            self._api.download_bucket_files(self._name, wanted, raise_on_missing_files=True)
            shutil.move(scratch / "file", to)

    def stage(self, path: str, source: str) -> None:
        self._api.batch_bucket_files(self._name, add=[(source, path)])
        self._staged.add(path)
        note_upload(source)

    def commit(self, add: dict[str, str], delete: Any, title: str, revision: None) -> None:
        staged, self._staged = self._staged, set()
        for path, source in add.items():
            if path not in staged:
                self._api.batch_bucket_files(self._name, add=[(source, path)])
                note_upload(source)
        for paths in filter(None, _manifests_first(delete)):
            self._api.batch_bucket_files(self._name, delete=paths)


def _manifests_first(paths: Any) -> tuple[list[str], list[str]]:
    """A checkpoint must cease to exist before its files go."""
    manifests = [path for path in paths if path.endswith("manifest.json")]
    return manifests, [path for path in paths if path not in manifests]


@contextmanager
def _download_scratch(to: str) -> Iterator[Path]:
    parent = download_folder(Path(to).parent)
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".download") as scratch:
        yield Path(scratch)


if __name__ == "__main__":
    api, name = hub_api(), sys.argv[1]
    serve({"repo": RepoStore(api, name), "bucket": BucketStore(api, name)})
