"""The figures about a data folder that meta.json keeps, and the same in words."""

from collections import Counter

import numpy as np

from clanker.console.log import counted, log
from clanker.data.folder import DataFolder
from clanker.data.shards import Shard
from clanker.data.tokenizer import Tokenizer
from clanker.prep.file_scan import LEFT_OUT, parts_left_out
from clanker.prep.preview import describe_skipped, show, stored_previews
from clanker.prep.shard_writer import Remainder
from clanker.serialization.tables import Table

_LONGEST_EXPONENT = 20


def summarize(
    folder: DataFolder, tokenizer: Tokenizer, skipped: Counter[str], remainder: Remainder
) -> Table:
    histogram = np.zeros(2**_LONGEST_EXPONENT + 1, np.int64)  # documents by length
    tokens_by_exponent = np.zeros(_LONGEST_EXPONENT + 1)
    longest = 0
    for record in folder.meta.shards:
        if record.split == "train":
            lengths = Shard(folder.path / record.name).lengths()
            capped = lengths.clip(max=len(histogram) - 1)
            np.add.at(histogram, capped, 1)
            np.add.at(tokens_by_exponent, np.log2(capped).astype(int), lengths)
            longest = max(longest, int(lengths.max()))
    median, high = np.searchsorted(histogram.cumsum(), histogram.sum() * np.array([0.5, 0.9]))
    at_least = tokens_by_exponent[::-1].cumsum()[::-1]
    seen = folder.stream("train").read(0, min(folder.meta.train_tokens, 2**20))
    chars = [place.chars for place in remainder.read.places]
    return {
        "bytes_per_token": round(float(tokenizer.byte_lengths()[seen.tokens].mean()), 3),
        "document_tokens": {"median": int(median), "p90": int(high), "longest": longest},
        "tokens_in_documents_of_at_least": {
            str(2**exponent): int(at_least[exponent]) for exponent in range(6, len(at_least))
        },
        "scored_share": round(float(seen.scored.mean()), 4),
        "source_shares": [round(count / max(sum(chars), 1), 4) for count in chars],
        "reached_scale": remainder.reached_limit,
        "skipped": {what: skipped[what] for what in sorted(skipped) if LEFT_OUT not in what},
        "left_out": parts_left_out(skipped),
    }


def show_findings(summary: Table) -> None:
    """Repeat what prep said of its sources and its tokenizer when it began."""
    for found in stored_previews(summary):
        show(found)
    for warning in filter(None, map(summary.get, ("tokenizer_warning", "markers_warning"))):
        log.warning("%s", warning)


def warn_if_short(folder: DataFolder, asked_scale: float | None) -> None:
    """`asked_scale` is --scale, if the user gave it."""
    meta = folder.meta
    if asked_scale and not meta.summary["reached_scale"]:
        log.warning(
            "--scale %g asks for %s tokens, and the sources hold only %s. Training on more "
            "tokens than that repeats the same text.",
            asked_scale,
            f"{meta.options.max_tokens:,}",
            f"{meta.train_tokens:,}",
        )


def describe(folder: DataFolder) -> str:
    meta, summary = folder.meta, folder.meta.summary
    lengths = summary["document_tokens"]
    extent = "all that --scale allows" if summary["reached_scale"] else "the sources have no more"
    lines = [
        f"{folder.path}: {counted(meta.documents, 'document')}, "
        f"{meta.train_tokens:,} training tokens ({extent}), {meta.val_tokens:,} for validation.",
        f"Vocabulary {meta.vocab_size:,}, {summary['bytes_per_token']:.2f} bytes per token. "
        f"Document lengths in tokens: median {lengths['median']:,}, "
        f"90th percentile {lengths['p90']:,}, longest {lengths['longest']:,}.",
    ]
    if meta.start_id is not None and meta.conversations < meta.documents:
        lines.append("Each text begins with the tokenizer's start token, which is not scored.")
    if meta.conversations and meta.options.prompts:
        kept = " It answers only those that have no answer." if meta.options.keep_answers else ""
        lines.append(f"They include {counted(meta.conversations, 'prompt')} for the parent.{kept}")
    elif meta.conversations:
        lines.append(
            f"They include {counted(meta.conversations, 'conversation')}. Only the assistant's "
            f"turns are scored, which leaves about {summary['scored_share']:.0%} of all tokens."
        )
    if len(shares := summary["source_shares"]) > 1:
        pairs = zip(meta.options.source or (), shares, strict=True)
        lines.append("Shares: " + ", ".join(f"{spec} {share:.0%}" for spec, share in pairs) + ".")
    if skipped := summary["skipped"]:
        lines.append(describe_skipped(skipped))
    return "\n".join(filter(None, [*lines, describe_left_out(folder)]))


def describe_left_out(folder: DataFolder) -> str | None:
    left_out = folder.meta.summary.get("left_out")
    return f"Left out: {'; '.join(left_out)}." if left_out else None
