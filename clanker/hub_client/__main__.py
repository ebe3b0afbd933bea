"""The process in which `downloads.py` has its files fetched."""

from huggingface_hub.errors import HFValidationError

from clanker.hub_client.client import hub_api
from clanker.hub_client.failures import HubRefusedError
from clanker.hub_client.worker import serve


class Downloads:
    def snapshot(self, repo: str, patterns: list[str], revision: str | None) -> str:
        try:
            return hub_api().snapshot_download(repo, allow_patterns=patterns, revision=revision)
        except HFValidationError as error:  # no model can have that name
            raise HubRefusedError(str(error), 404) from None

    def dataset_file(self, repo: str, name: str, revision: str, folder: str) -> str:
        where = {"repo_type": "dataset", "revision": revision, "local_dir": folder}
        return hub_api().hf_hub_download(repo, name, **where)


if __name__ == "__main__":
    serve({"hub": Downloads()})
