"""A GGUF file's tokenizer, with its start token, its stop ids and its sampling settings."""

import json
from typing import Any

import tokenizers

from clanker.console.log import log
from clanker.data.chat_encoder import stop_ids_of
from clanker.data.chat_format import ChatFormat
from clanker.data.tokenizer import BYTE_FALLBACK, Tokenizer
from clanker.errors import UsageError
from clanker.model_loading.files import ModelFiles
from clanker.model_loading.generation_config import sampling_in, stop_ids_in
from clanker.serialization.tables import Table

# The programs wrap every prompt in a chat template, by default ChatML. This one adds nothing.
_NO_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
# The format has no list of stop ids. llama.cpp stops at the token in each of these roles.
_STOP_ROLES = ("eos", "eot", "eom", "fim_sep", "fim_rep", "fim_pad")


def describe_tokenizer(writer: Any, model: ModelFiles, vocab_size: int) -> None:
    """`vocab_size` is the rows of the embedding, which may be more or fewer than the tokens."""
    from gguf import TokenType as kinds

    tokenizer = model.load_tokenizer()
    # Through the library, since older files leave their model's type out.
    table = json.loads(tokenizers.Tokenizer.from_str(tokenizer.definition).to_str())
    adds_space = _sentencepiece_adds_space(table)
    splitter = _splitter_name(table) if adds_space is None else "default"
    tokens = {id_: token for token, id_ in table["model"]["vocab"].items()}
    types = dict.fromkeys(tokens, kinds.NORMAL)
    for added in table["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    tokens = {id_: token for id_, token in tokens.items() if id_ < vocab_size}
    names = [tokens.get(id_, f"[PAD{id_}]") for id_ in range(vocab_size)]
    merges = [m if isinstance(m, str) else " ".join(m) for m in table["model"]["merges"]]
    writer.add_tokenizer_model("gpt2" if adds_space is None else "llama")
    writer.add_tokenizer_pre(splitter)
    if adds_space is None:
        writer.add_token_merges(merges)
    else:  # it merges the pair whose token has the highest score
        ranks = {pair.replace(" ", ""): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(name, len(merges))) for name in names])
        writer.add_add_space_prefix(adds_space)
        types |= {id_: kinds.BYTE for id_, name in tokens.items() if BYTE_FALLBACK.fullmatch(name)}
        if tokenizer.unknown_id is not None:
            writer.add_unk_token_id(tokenizer.unknown_id)
    writer.add_token_list(names)
    writer.add_token_types([types.get(id_, kinds.UNUSED) for id_ in range(len(names))])
    _describe_special_tokens(writer, model, tokenizer, {name: id_ for id_, name in tokens.items()})
    _describe_sampling(writer, model.generation())


def _describe_special_tokens(
    writer: Any, model: ModelFiles, tokenizer: Tokenizer, id_of: dict[Any, int]
) -> None:
    chat, start_id = ChatFormat.beside(model.tokenizer_file), model.start_id()
    named_start = id_of.get(chat and chat.bos_token, tokenizer.eot_id)
    writer.add_bos_token_id(named_start if start_id is None else start_id)
    writer.add_add_bos_token(start_id is not None)
    writer.add_chat_template(chat.template if chat else _NO_TEMPLATE)
    eos_id = id_of.get(chat and chat.eos_token, tokenizer.eot_id)
    others = stop_ids_of(chat, tokenizer).union(stop_ids_in(model.generation())) - {eos_id}
    stops = [eos_id, *sorted(id_ for id_ in others if id_ in id_of.values())]
    for role, id_ in zip(_STOP_ROLES, stops, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", id_)
    if left_out := stops[len(_STOP_ROLES) :]:
        log.warning("A GGUF file has no room for these stop ids: %s.", left_out)


def _describe_sampling(writer: Any, generation: Table) -> None:
    if not (own := sampling_in(generation)):
        return
    writer.add_sampling_temp(float(own["temperature"]))
    writer.add_sampling_top_p(float(own["top_p"]))
    # llama.cpp's defaults for these two would truncate the draws further.
    writer.add_sampling_top_k(own.get("top_k", 0))
    writer.add_sampling_min_p(float(generation.get("min_p", 0)))
    if "repetition_penalty" in generation:
        writer.add_sampling_penalty_repeat(float(generation["repetition_penalty"]))


def _steps(table: Table, part: str, key: str) -> list[Table]:
    whole = table.get(part) or {}
    return whole.get(key, [whole])


def _sentencepiece_adds_space(table: Table) -> bool | None:
    """Whether it puts a space before a text. None unless it is a BPE like Mistral 7B's."""
    if table["model"]["type"] != "BPE" or not table["model"].get("byte_fallback"):
        return None
    splitter = table.get("pre_tokenizer") or {}
    normalizers = [step.get("type") for step in _steps(table, "normalizer", "normalizers")]
    if splitter.get("type") == "Metaspace":
        return splitter["prepend_scheme"] != "never"
    return "Prepend" in normalizers if not splitter and "Replace" in normalizers else None


def _splitter_name(table: Table) -> str:
    """llama.cpp knows pre-tokenizers by name only."""
    steps = _steps(table, "pre_tokenizer", "pretokenizers")
    kinds = [step.get("type") for step in steps]
    if table["model"]["type"] == "BPE" and not steps[-1].get("add_prefix_space"):
        if kinds == ["ByteLevel"]:
            return "gpt-2"
        if kinds == ["Digits", "ByteLevel"]:
            return "smollm"
        if kinds == ["Split", "ByteLevel"]:
            pattern = steps[0]["pattern"].get("Regex", "")
            splits_at_capitals = r"\p{Lu}" in pattern
            if r"|\p{N}|" in pattern:
                return "tekken" if splits_at_capitals else "qwen2"
            if r"|\p{N}{1,3}|" in pattern:
                return "gpt-4o" if splits_at_capitals else "llama-bpe"
    raise UsageError(
        f"This model's tokenizer is a {table['model']['type']} that splits text by "
        f"{' and '.join(map(str, kinds))}. The GGUF export needs a byte-level BPE like GPT-2's, "
        "or a SentencePiece BPE like Mistral 7B's."
    )
