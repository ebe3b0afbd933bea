"""What `clanker eval` measures: a table for JSON, and the same in words."""

import dataclasses
import math
import statistics

import numpy as np

from clanker.console.log import counted
from clanker.errors import import_extra
from clanker.evaluation import lengths
from clanker.evaluation.bound import Bound, eval_set_for, unigram_loss
from clanker.evaluation.judge import Judge
from clanker.evaluation.options import DEFAULT_SAMPLES, EvalOptions
from clanker.evaluation.text import chosen_text
from clanker.inference.loaded_model import LoadedModel
from clanker.inference.options import DEFAULT_NEW_TOKENS, SamplingOptions
from clanker.model_loading.files import open_model
from clanker.run_folder.measured_context import record_reach
from clanker.run_folder.run import RUN_FILE
from clanker.serialization.tables import Table, to_table

_UNIGRAM_TOKENS = 2**24


def evaluate(model: LoadedModel, options: EvalOptions) -> tuple[Table, str]:
    if not options.data_dir and (own := model.files.data_dir) and own.exists():
        options = dataclasses.replace(options, data_dir=own)
    if options.tasks:
        tasks = import_extra("clanker.evaluation.tasks", "tasks", "--tasks")
        return tasks.evaluate_tasks(model, options)
    if options.judge:
        return _judged(model, options)
    return _by_length(model, options) if options.rising_lengths() else _bound(model, options)


def _judged(model: LoadedModel, options: EvalOptions) -> tuple[Table, str]:
    """At temperature 1, so that the samples are the model's own distribution."""
    judge = Judge(str(options.judge), model.network.head.device)  # it may be refused
    numbers = range(options.samples or DEFAULT_SAMPLES)
    requests = [model.continuation("", options.seq_len or DEFAULT_NEW_TOKENS, n) for n in numbers]
    samples = model.generator(requests).run(requests, SamplingOptions(temperature=1, top_p=1))
    table = judge.score([sample.text for sample in samples])
    return table, (
        f"Perplexity {table['generative_perplexity']:,.1f} under {options.judge}, at an entropy "
        f"of {table['sample_entropy']:.2f} nats, over {counted(table['samples'], 'sample')}."
    )


def _by_length(model: LoadedModel, options: EvalOptions) -> tuple[Table, str]:
    asked, rows = options.rising_lengths(), chosen_text(model, options).rows
    documents = np.split(rows.tokens, rows.lengths.cumsum()[:-1])
    windows = lengths.windows_of(documents, asked[-1])
    results = lengths.by_length(model, windows, asked, options.max_tokens)
    short, reach = sum(len(d) < asked[-1] for d in documents), lengths.reach(results)
    lines = [f"Left out as too short: {short:,} of {counted(len(documents), 'document')}."]
    for result in results:
        found = f"{statistics.fmean(result.retrieval):.0%}" if result.retrieval else "no room for"
        lines.append(
            f"{result.length:>9,}: bound {result.nelbo:.3f} ± {result.stderr:.3f} "
            f"({result.ratio:.3f} of the first), {found} pass keys"
        )
    made, run = model.files.provenance, model.files.folder.parent
    # A list that starts past the trained length, or ends before it, shows no reach.
    if made and asked[0] <= made.recipe.seq_len <= reach and (run / RUN_FILE).exists():
        record_reach(run, made.weights_sha256, reach)
        basis = "" if any(results[0].retrieval or ()) else ", by the bound alone: no key is found"
        lines.append(f"Recorded for these weights: a usable context of {reach:,} tokens{basis}.")
    table = {"lengths": to_table(results), "reach": reach, "documents_too_short": short}
    return table, "\n".join(lines)


def _bound(model: LoadedModel, options: EvalOptions) -> tuple[Table, str]:
    text, most = chosen_text(model, options), options.max_tokens
    eval_set = eval_set_for(model, text.rows, options.seq_len, most)
    losses = eval_set.losses(model.network, model.kernels)
    bound = eval_set.bound(losses, text.byte_lengths)
    table, lines = to_table(bound), [_in_words(model, bound)]
    if text.folder:
        stream = text.folder.stream("train")
        counted = stream.read(0, min(len(stream), _UNIGRAM_TOKENS))
        seen = counted.tokens[counted.scored]
        table["unigram"] = unigram_loss(seen, eval_set.text, model.tokenizer.vocab_size)
        lines.append(
            f"Token frequencies alone (the unigram baseline) score {table['unigram']:.3f}."
        )
    if not options.against:
        return table, "\n".join(lines)

    other = LoadedModel(open_model(options.against), model.network.head.device.type)
    other.files.warn_if_interim()
    same_tokens = model.files.shares_tokenizer(other.files.tokenizer_file)
    same_rows = same_tokens and model.start_id == other.start_id
    their_text = text if same_rows else chosen_text(other, options)
    theirs = eval_set_for(other, their_text.rows, eval_set.seq_len, most)
    their_losses = theirs.losses(other.network, other.kernels)
    their_bound = theirs.bound(their_losses, their_text.byte_lengths)
    table["against"] = to_table(their_bound)
    lines.append(f"{options.against}: {_in_words(other, their_bound)}")
    if not same_tokens:
        return table, "\n".join([*lines, "Their tokenizers differ, so only bits per byte compare."])
    difference, stderr = (
        bound.nelbo - their_bound.nelbo,
        math.hypot(bound.stderr, their_bound.stderr),
    )
    if same_rows and theirs.repeats == eval_set.repeats:
        # Span by span, which takes the text's own noise out.
        differences = eval_set.span_bounds(losses) - theirs.span_bounds(their_losses)
        difference, stderr = eval_set.mean_and_stderr(differences)
    table |= {"difference": difference, "difference_stderr": stderr}
    lines.append(f"First minus second, on the same text: {difference:+.4f} ± {stderr:.4f}.")
    if model.kind is not other.kind:
        lines.append("They are models of different kinds, and a bound is above the exact loss.")
    if bound.causal_nll is not None and their_bound.causal_nll is not None:
        table["causal_difference"] = exact = bound.causal_nll - their_bound.causal_nll
        lines.append(f"Left to right, where both are exact: {exact:+.4f}.")
    return table, "\n".join(lines)


def _in_words(model: LoadedModel, bound: Bound) -> str:
    words = (
        f"{model.kind.score_name} {bound.nelbo:.3f} ± {bound.stderr:.3f} nats per token at "
        f"context {bound.seq_len:,}, on {bound.tokens:,} tokens: perplexity "
        f"{bound.perplexity:,.1f}, {bound.bits_per_byte:.3f} bits per byte."
    )
    if bound.causal_nll is None or math.isclose(bound.causal_nll, bound.nelbo):
        return words
    return (
        f"{words} Left to right, exactly: {bound.causal_nll:.3f} nats per token, "
        f"{bound.causal_bits_per_byte:.3f} bits per byte."
    )
