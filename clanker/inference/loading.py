"""Loading whichever kind of model a command was given, to write text with."""

from clanker.inference.drafted_model import DraftedModel
from clanker.inference.loaded_model import LoadedModel
from clanker.model_loading.files import ModelFiles

Writer = LoadedModel | DraftedModel


def load_writer(files: ModelFiles, device: str | None, compiled: bool | None = None) -> Writer:
    if files.is_drafter:
        return DraftedModel(files, device)
    return LoadedModel(files, device, compiled)
