"""Prep's first pass, over a sample: all that precedes the training shards and ignores --scale.

In order: a preview of each source, the validation split, the tokenizer and its chat format.
"""

import datetime
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from clanker.console.log import log
from clanker.data.chat_format import CHAT_FILE, CHATML, CHATML_MARKERS, PLAIN_CHATML, ChatFormat
from clanker.data.folder import TOKENIZER_FILE
from clanker.data.messages import Conversation
from clanker.data.rows import Rows
from clanker.data.stored_options import StoredOptions
from clanker.data.template_arguments import template_arguments
from clanker.data.text_loss import loss_warning, text_bytes_scale
from clanker.data.tokenizer import Tokenizer
from clanker.errors import UsageError
from clanker.prep.encoder import Encoder
from clanker.prep.holdout import Holdout, hold_out
from clanker.prep.mixture import Mixture, sample
from clanker.prep.preview import preview, show
from clanker.prep.sources import Document, Source
from clanker.prep.vocabulary import cut_long_words, train_tokenizer, with_chat_markers
from clanker.prep.workspace import Workspace
from clanker.serialization.manifest import write_file
from clanker.serialization.tables import Table, to_table

_SAMPLE_CHARS_PER_ENTRY = 1500
_SAMPLE_CHARS = (4_000_000, 100_000_000)
_TEXTS_FOR_MARKERS = 100
_MAX_VALIDATION_CHARS = 50_000_000


def first_pass(
    workspace: Workspace,
    sources: list[Source],
    val_sources: list[Source],
    tokenizer: Tokenizer | None,
    chat: ChatFormat | None,
) -> Encoder:
    """Write the tokenizer and the validation shard. Without a `tokenizer`, one is trained."""
    options, (least, most) = workspace.state.options, _SAMPLE_CHARS
    previews, seen = [], []
    # A preview may reach a malformed record that version 0.1 never read.
    for source in [] if options.uses_legacy_rules else sources + val_sources:
        found, documents = preview(source, "train" if source in sources else "val", options)
        show(found)
        previews.append(found)
        seen += documents
    chars = min(max((options.vocab_size or 2**14) * _SAMPLE_CHARS_PER_ENTRY, least), most)
    drawn = sample(sources, options, chars) if tokenizer is None or not val_sources else []
    validation, holdout, skipped = _validation_split(val_sources, drawn, options)
    for_chat = workspace.state.holds_conversations or any(
        isinstance(document, Conversation) for document in (*seen, *drawn, *validation)
    )
    findings: Table = {"sources": to_table(previews)}
    if tokenizer is None:
        assert options.vocab_size and options.tokenizer_kind
        log.info("Training a tokenizer with a vocabulary of %s.", f"{options.vocab_size:,}")
        texts = _texts(part for document in drawn for part in holdout.training_parts(document))
        if not options.uses_legacy_rules:
            texts = [part for text in texts for part in cut_long_words(text)]
        kind = options.tokenizer_kind
        tokenizer = train_tokenizer(texts, options.vocab_size, kind, for_chat=for_chat)
    else:
        findings |= _losses(tokenizer, _texts(seen), _texts(validation))
    if warning := _markers_warning(tokenizer, [each for each in seen if isinstance(each, str)]):
        log.warning("%s", warning)
        findings["markers_warning"] = warning
    if for_chat and chat is None and options.prompts:
        log.info("The parent has no chat template, so it continues each prompt as plain text.")
    elif for_chat and chat is None:
        tokenizer = _with_default_template(tokenizer)
        chat = CHATML if options.reads_every_field else PLAIN_CHATML
        if options.uses_start_token and tokenizer.start_id is not None:
            chat = chat.after_start_token(tokenizer.decode([tokenizer.start_id]))
    if chat is not None:
        chat = chat.with_arguments(template_arguments(options.template_arg))
    elif options.template_arg:
        log.warning("--template-arg does not apply, since this data has no chat template.")
    chat = _write_tokenizer(workspace, tokenizer, chat)
    encoder = workspace.encoder(tokenizer, chat)
    skipped += _write_validation(workspace, encoder, validation)
    workspace.save(holdout=holdout, skipped=dict(skipped), chat=chat, findings=findings)
    return encoder


def _validation_split(
    sources: list[Source], drawn: Sequence[Document], options: StoredOptions
) -> tuple[list[Document], Holdout, Counter[str]]:
    """Its documents, and what was skipped in reading them. Without `sources`, it is held out."""
    mixture = Mixture(sources, replace(options, weight=None))
    documents, chars = [], 0
    for document in mixture:
        documents.append(document)
        chars += len(document)
        if chars > _MAX_VALIDATION_CHARS:
            log.info("Validation takes the first %s documents only.", f"{len(documents):,}")
            break
    if sources:
        holdout = Holdout.of(documents)
    else:
        documents, holdout = hold_out(drawn, from_end=options.uses_legacy_rules)
    if not documents:
        where = options.val_source or ", ".join(options.source or ())
        raise UsageError(f"{where} holds too little text to train and validate on.")
    return documents, holdout, mixture.skipped()


def _texts(documents: Iterable[Document]) -> list[str]:
    """The text within documents, as a tokenizer will meet it."""
    texts = []
    for document in documents:
        if isinstance(document, Conversation):
            texts += [f"{turn['role']}\n{turn['content']}" for turn in document.messages]
            texts += [document.details] if document.details else []
        elif isinstance(document, str):
            texts.append(document)
    return texts


def _losses(tokenizer: Tokenizer, seen: list[str], validation: list[str]) -> Table:
    """Warn if an adopted tokenizer loses text, and return what the summary keeps of that."""
    findings: Table = {}
    if warning := loss_warning(tokenizer, seen):
        log.warning("%s", warning)
        findings["tokenizer_warning"] = warning
    if (scale := text_bytes_scale(tokenizer, validation)) != 1:
        findings["text_bytes_scale"] = scale
    return findings


def _markers_warning(tokenizer: Tokenizer, texts: Sequence[str]) -> str | None:
    """For text that a chat template has already written."""
    special = [token.content for token in tokenizer.added_tokens.values() if token.special]
    looked_at = texts[:: len(texts) // _TEXTS_FOR_MARKERS + 1]
    spelled = [
        marker
        for marker in dict.fromkeys([*CHATML_MARKERS, *special])
        if sum(marker in text[:2000] for text in looked_at) > len(looked_at) / 4
    ]
    return (
        f"The text spells {' and '.join(spelled[:3])}, and such markers become letters here, not "
        "special tokens. If it holds conversations, save each as a list of `messages`: the chat "
        "template then writes the markers, and only the answers are scored."
        if spelled
        else None
    )


def _with_default_template(tokenizer: Tokenizer) -> Tokenizer:
    extended = with_chat_markers(tokenizer)
    markers = " and ".join(CHATML_MARKERS)
    log.info(
        "The tokenizer has no chat template of its own, so conversations are written in ChatML, "
        "with %s%s.",
        markers,
        "" if extended is tokenizer else ", which are added to its vocabulary",
    )
    return extended


def _write_tokenizer(
    workspace: Workspace, tokenizer: Tokenizer, chat: ChatFormat | None
) -> ChatFormat | None:
    """Return the chat format as it is written: one that tells the date keeps today's."""
    write_file(workspace.path / TOKENIZER_FILE, tokenizer.definition.encode())
    workspace.add_file(TOKENIZER_FILE)
    if chat is None:
        return None
    if "strftime_now" in chat.template and chat.date is None:
        chat = replace(chat, date=datetime.date.today().isoformat())
    write_file(workspace.path / CHAT_FILE, chat.to_bytes())
    workspace.add_file(CHAT_FILE)
    return chat


def _write_validation(
    workspace: Workspace, encoder: Encoder, documents: list[Document]
) -> Counter[str]:
    """Returns what the chat template refused or left out."""
    with ThreadPoolExecutor(1) as pool:  # the main thread stays free to hear a signal
        groups = (documents[start : start + 64] for start in range(0, len(documents), 64))
        encoded = list(pool.map(encoder.encode, groups))
    rows = Rows.join(group.rows for group in encoded)
    if not len(rows.tokens):
        raise UsageError("The chat template refuses every conversation of the validation split.")
    workspace.add_shard("val", rows, encoder.tokenizer.vocab_size)
    return sum((group.skipped for group in encoded), Counter())
