"""`eval --speed`: greedy decoding with drafts against the same without, in turn, by the clock."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from clanker.console.log import counted, log
from clanker.data.answers import Prompts
from clanker.data.folder import DataFolder
from clanker.devices.kernel_choice import hardware_name
from clanker.errors import UsageError
from clanker.evaluation.options import EvalOptions
from clanker.inference.drafted_model import DraftedModel
from clanker.inference.loaded_model import LoadedModel
from clanker.inference.loading import Writer
from clanker.inference.options import DEFAULT_NEW_TOKENS, SamplingOptions
from clanker.inference.stock_decoding import Decoded, decode_with_stock
from clanker.model_loading.stock import load_stock
from clanker.prep.file_scan import JOINER
from clanker.prep.texts import read_conversation_prompts
from clanker.run_folder.measured_speed import Speed, describe_speed, record_speed
from clanker.run_folder.run import RUN_FILE
from clanker.serialization.tables import Table, to_table

_PROMPTS = 8
_TRIAL_PROMPTS, _WARM_UP_TOKENS = 2, 8
_OURS, _STOCK = "clanker", "transformers"


@dataclass(frozen=True)
class Way:
    """One way to decode a prompt, up to so many tokens."""

    engine: str
    decode: Callable[[Sequence[int], int], Decoded]
    drafts: int = 0


def speed_of(model: Writer, options: EvalOptions) -> tuple[Table, str]:
    """Also keeps the result with the model's run."""
    plain, drafted = ways_of(model)
    prompts = _prompts(model, options)
    limit = _new_tokens(model)
    log.info("Timing %s of up to %d tokens each.", counted(len(prompts), "answer"), limit)
    best = [fastest(ways, prompts[:_TRIAL_PROMPTS], limit) for ways in (plain, drafted)]
    before, after = in_turn(best, prompts, limit)
    speed = compare(best[0], best[1], before, after, hardware_name(model.device))
    words, made, run = describe_speed(speed), model.files.provenance, model.files.folder.parent
    if made is not None and (run / RUN_FILE).exists():
        record_speed(run, made.weights_sha256, speed)
        words += " This is kept with the run, for its report and its exports."
    return to_table(speed), words


def ways_of(model: Writer) -> tuple[list[Way], list[Way]]:
    """Those without drafts, and those with a few lengths of draft."""
    if "speculative" not in model.kind.strategies:
        raise UsageError(
            f"{model.files.name} makes no drafts, so --speed has nothing to compare. It is for the "
            "recipes draft, convert and blocks."
        )
    lengths = draft_lengths(max((model.kind.block_len(model.files.stage) or 2) - 1, 1))
    if isinstance(model, DraftedModel):
        if model.objection:
            raise UsageError(f"The drafter cannot be timed here: transformers {model.objection}.")
        ways = [Way(_STOCK, partial(_with_drafter, model, n), n) for n in (0, *lengths)]
        return ways[:1], ways[1:]
    ways = [Way(_OURS, partial(_with_our_decoder, model, n), n) for n in (0, *lengths)]
    # On a GPU, our plain decoding replays graphs and `generate` is no rival.
    if model.device.type == "cpu" and importlib.util.find_spec("transformers"):
        stock = load_stock(model.files, model.device, torch.float32)
        stock.generation_config = type(stock.generation_config)()
        banned = sorted(model.tokenizer.control_ids - model.stop_ids)
        decode = partial(decode_with_stock, stock, stop_ids=model.stop_ids, suppress_tokens=banned)
        return [ways[0], Way(_STOCK, decode)], ways[1:]
    return ways[:1], ways[1:]


def draft_lengths(most: int) -> list[int]:
    """The few that are tried, rising to `most`."""
    return sorted({min(2, most), most // 2 + 1, most})


def in_turn(
    ways: Sequence[Way], prompts: Sequence[Sequence[int]], limit: int
) -> list[list[Decoded]]:
    """Each way's answers. They take turns at going first, so that a drift meets them alike."""
    for way in ways:
        way.decode(prompts[0], _WARM_UP_TOKENS)
    answers: list[list[Decoded]] = [[] for _ in ways]
    for number, prompt in enumerate(prompts):
        for index in np.roll(range(len(ways)), number):
            answers[index].append(ways[index].decode(prompt, limit))
    return answers


def fastest(ways: Sequence[Way], prompts: Sequence[Sequence[int]], limit: int) -> Way:
    if len(ways) == 1:
        return ways[0]
    return ways[int(np.argmax(list(map(tokens_per_second, in_turn(ways, prompts, limit)))))]


def compare(
    plain: Way, drafted: Way, before: list[Decoded], after: list[Decoded], hardware: str
) -> Speed:
    same = sum(one.ids == other.ids for one, other in zip(before, after, strict=True))
    ratios = [
        tokens_per_second([other]) / tokens_per_second([one])
        for one, other in zip(before, after, strict=True)
    ]
    return Speed(
        drafts=drafted.drafts,
        tokens_per_pass=tokens_per_pass(after),
        speedup=tokens_per_second(after) / tokens_per_second(before),
        speedup_range=(min(ratios), max(ratios)),
        identical=same == len(before),
        hardware=hardware,
        engine=drafted.engine,
        plain_engine=plain.engine,
        plain_tokens_per_second=tokens_per_second(before),
        prompts=len(before),
        identical_prompts=same,
        break_even=seconds_per_pass(after) / seconds_per_pass(before),
    )


def tokens_per_second(answers: Sequence[Decoded]) -> float:
    return sum(len(each.ids) for each in answers) / sum(each.seconds for each in answers)


def tokens_per_pass(answers: Sequence[Decoded]) -> float:
    return sum(len(each.ids) for each in answers) / sum(each.passes for each in answers)


def seconds_per_pass(answers: Sequence[Decoded]) -> float:
    """The lower quartile, since a busy machine only adds time. The prompts' passes are apart."""
    later = [gap for each in answers for gap in np.diff(each.marks[1:]).tolist()]
    return float(np.quantile(later or [each.seconds for each in answers], 0.25))


def _with_drafter(model: DraftedModel, drafts: int, prompt: Sequence[int], limit: int) -> Decoded:
    model.assistant.config.block_size = drafts + 1
    assistant = model.assistant if drafts else None
    return decode_with_stock(model.parent, prompt, limit, model.stop_ids, assistant)


def _with_our_decoder(
    model: LoadedModel, drafts: int, prompt: Sequence[int], limit: int
) -> Decoded:
    options = SamplingOptions("causal", temperature=0)
    if drafts:
        options = replace(options, strategy="speculative", block_len=drafts + 1)
    generator, decoded = model.generator(), Decoded()
    request = model.continuation(prompt, limit)
    (done,) = generator.run([request], options, lambda _: decoded.marks.append(time.perf_counter()))
    decoded.ids = done.ids[len(prompt) :] + ([] if done.stopped_by is None else [done.stopped_by])
    return decoded


def _new_tokens(model: Writer) -> int:
    return min(DEFAULT_NEW_TOKENS, max(model.files.window // 2, 1))


def _prompts(model: Writer, options: EvalOptions) -> list[list[int]]:
    """A file's, in the chat template if there is one. Otherwise some of the validation split's."""
    if options.prompt_file:
        talks = read_conversation_prompts(options.prompt_file, options.text_field)[: options.limit]
        if model.chat_format is not None:
            return [model.chat_ids(each.messages, each.tools, each.arguments) for each in talks]
        texts = (JOINER.join(turn["content"] for turn in each.messages) for each in talks)
        return [model.start + model.tokenizer.encode(text) for text in texts]
    place = options.data_dir or model.files.data_dir
    if place is None or not (options.data_dir or place.exists()):
        raise UsageError("The model's own data is not here. Give prompts with --prompt-file.")
    folder = DataFolder.open(place)
    folder.verify("val")
    if not model.files.shares_tokenizer(folder.tokenizer_file):
        raise UsageError(f"{place} is in another model's tokens. Give --prompt-file instead.")
    longest = max(model.files.window - _new_tokens(model), 1)
    return Prompts(folder.stream("val"), longest).spread(options.limit or _PROMPTS)
