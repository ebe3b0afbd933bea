"""The text that a model is scored on, in that model's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clanker.console.log import log
from clanker.data.folder import DataFolder
from clanker.data.messages import Conversation
from clanker.data.rows import Rows
from clanker.data.text_loss import loss_warning, own_byte_lengths
from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError
from clanker.evaluation.options import EvalOptions
from clanker.inference.loaded_model import LoadedModel
from clanker.prep.texts import read_documents


@dataclass(frozen=True)
class Text:
    rows: Rows
    byte_lengths: np.ndarray  # for each id, so that the tokens add up to the text's own bytes
    folder: DataFolder | None = None  # if it is a folder's validation split, in the same tokens

    @classmethod
    def of_documents(cls, model: LoadedModel, documents: Sequence[str | Conversation]) -> "Text":
        """Of a conversation, only the answers are scored."""
        if not documents:
            raise UsageError("There is no text to score.")
        tokenizer, parts = model.tokenizer, []
        for document in documents:
            if isinstance(document, str):
                ids = model.start + tokenizer.encode(document)
                parts.append(Rows.of_documents([np.array([*ids, tokenizer.eot_id])]))
                continue
            for ids, scored in model.require_chat().encode(document):
                tokens = np.array([*ids, tokenizer.eot_id])
                parts.append(Rows(tokens, np.array([len(tokens)]), np.array([*scored, False])))
        texts = [str(document) for document in documents]
        if warning := loss_warning(tokenizer, texts):
            log.warning("%s", warning)
        return cls(Rows.join(parts), own_byte_lengths(tokenizer, texts))

    @classmethod
    def of_folder(cls, model: LoadedModel, folder: DataFolder) -> "Text":
        folder.verify("val")
        stream, theirs = folder.stream("val"), Tokenizer.load(folder.tokenizer_file)
        rows = stream.read(0, len(stream))
        if model.files.shares_tokenizer(folder.tokenizer_file):
            if folder.meta.start_id != model.start_id:
                documents = stream.scored_documents()
                rows = Rows.join(_restarted(each, folder, model) for each in documents)
            return cls(rows, folder.byte_lengths(theirs), folder)
        if not rows.scored.all():
            raise UsageError(
                f"{folder.path} holds conversations in the tokens of another model than "
                f"{model.files.name}. Give their file with --text instead."
            )
        first = int(folder.meta.start_id is not None)
        return cls.of_documents(model, [theirs.decode(ids[first:-1]) for ids in stream.documents()])


def _restarted(document: Rows, folder: DataFolder, model: LoadedModel) -> Rows:
    """Plain text with the model's start token, if it has one, in place of the folder's."""
    if not document.scored.all():
        return document
    text = document.tokens[int(folder.meta.start_id is not None) :]
    return Rows.of_documents([np.array([*model.start, *text])])


def chosen_text(model: LoadedModel, options: EvalOptions) -> Text:
    """What --text or --data-dir names."""
    if options.text:
        return Text.of_documents(model, read_documents(options.text, options.text_field))
    if options.data_dir is None:
        raise UsageError("The model's own data is not here. Give --data-dir or --text.")
    return Text.of_folder(model, DataFolder.open(options.data_dir))
