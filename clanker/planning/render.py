"""A plan in words, and as a table for JSON."""

import math
from dataclasses import replace

from clanker.console.log import format_bytes, format_table
from clanker.data.options import DRAFT_SOURCE
from clanker.data.stored_options import token_bytes
from clanker.devices.gpu_specs import TPU_V5E
from clanker.planning.drafter import PASS_SECONDS, DraftPlan
from clanker.planning.estimate import (
    ASSUMED_MFU,
    SHORTEST_STEP_SECONDS,
    Machine,
    Plan,
    training_hours,
)
from clanker.recipe.memory import USABLE_SHARE
from clanker.recipe.resolve import find_size
from clanker.recipe.schema import Stage
from clanker.serialization.tables import Table

ADAPT_NOTE = (
    "Without --recipe this is adapt, which retrains all weights to attend both ways. To make a "
    "pretrained model faster, use --recipe draft, and to teach it new text, --recipe blocks "
    "--lora-rank 16."
)


def _basis(plan: Plan) -> str:
    if plan.measured:
        return f"Estimated, at the speed measured in {plan.measured.source}"
    if plan.has_small_steps:
        return (
            f"Estimated, at {1 / SHORTEST_STEP_SECONDS:g} steps a second, too small to fill a GPU"
        )
    device = "TPU" if plan.machine.card is TPU_V5E else "GPU"
    return f"Estimated, at {ASSUMED_MFU:.0%} of the {device}'s peak speed on web-like documents"


def _name(plan: Plan) -> str:
    if plan.parent:
        return f"{plan.recipe.base} {plan.parent.rstrip('/').rpartition('/')[2]}"
    return plan.recipe.size


def short_form(plan: Plan, hours: float, progress: float = 0.0) -> str:
    sessions = plan.sessions(hours, progress)
    text = (
        f"{_basis(plan)}: {_name(plan)} ({format_count(plan.parameters)} parameters) on "
        f"{plan.machine} for {plan.budget} sees {format_count(plan.tokens)} tokens, "
        f"{format_ratio(plan.passes)} passes over the data, and the whole run costs "
        f"${plan.dollars(hours):,.2f}. Sessions of {hours:g} h still to go: {sessions}."
    )
    if sessions > 1:
        enough = math.floor((plan.hours * progress + training_hours(hours)) * 100) / 100
        text += f" --budget-hours {enough:g} would finish in this one."
    return text


def as_table(plan: Plan, hours: float) -> Table:
    loss = plan.predicted_loss
    fits = [plan.fit(stage) for stage in plan.recipe.stages]
    weights_bytes = 4 * plan.recipe.trainable_parameters(plan.vocab_size)
    return {
        "size": plan.recipe.size,
        "recipe": plan.recipe.base,
        "init_from": plan.parent,
        "gpu": str(plan.machine),
        "estimate": True,
        "parameters": plan.parameters,
        "fits": all(fits),
        "memory_bytes": round(max(map(plan.peak_bytes, plan.recipe.stages))),
        "micro_batch": fits[-1].rows if fits[-1] else None,
        "tokens_per_second": round(plan.tokens / plan.hours / 3600),
        "speed_measured": plan.measured is not None,
        "hours": round(plan.hours, 3),
        "tokens": round(plan.tokens),
        "tokens_per_parameter": round(plan.tokens / plan.parameters, 2),
        "passes": round(plan.passes, 3),
        "data_bytes": plan.tokens_to_prepare * token_bytes(plan.vocab_size),
        "disk_bytes": 4 * plan.checkpoint_bytes + weights_bytes,
        "mirror_bytes": 4 * plan.checkpoint_bytes + weights_bytes,
        "sessions": plan.sessions(hours),
        "dollars": round(plan.dollars(hours), 2),
        "dollars_per_hour": round(plan.machine.dollars_per_hour, 3),
        "useful_passes": round(plan.useful_passes),
        "predicted_loss": loss and round(loss, 3),
    }


def long_form(plan: Plan, hours: float) -> str:
    table = as_table(plan, hours)
    data = f"{format_ratio(plan.passes)} passes over {format_count(plan.train_tokens)} tokens"
    if isinstance(plan, DraftPlan):
        data = (
            f"{format_ratio(plan.passes)} passes over {format_count(plan.answered_tokens)} tokens"
            f" of prompts and answers. Answering takes {plan.answering_hours:.2g} h, at an assumed "
            f"{plan.answering_speed:,.0f} tokens a second ({1000 * PASS_SECONDS:g} ms a pass)"
        )
    elif plan.passes > 1:
        data += f"; to repeat none, you need {format_count(plan.tokens)}"
    if plan.passes > plan.useful_passes:
        data += f". Expect it to overfit after about {plan.useful_passes:.0f}"
    card = plan.machine.card
    memory = (
        f"{table['memory_bytes'] / 2**30:.1f} GiB, where a card of {card.memory_gb} GB has "
        f"{USABLE_SHARE * card.memory_gib:.1f} GiB to use"
    )
    rows = {
        "Parameters": f"{plan.parameters:,} (exact)",
        "GPU memory": memory if plan.fits else f"{memory}: it does not fit",
        "Tokens": f"{format_count(plan.tokens)}, {format_ratio(plan.tokens / plan.parameters)} per "
        f"parameter, at {table['tokens_per_second']:,} a second",
        "Data": data,
        "Disk": f"{format_bytes(table['disk_bytes'])} for checkpoints, "
        f"{format_bytes(table['data_bytes'])} for data",
        "Mirror": f"{format_bytes(table['mirror_bytes'])} at most",
        "Sessions": f"{table['sessions']} of {hours:g} h, for {_hours(plan)} h of steps",
        "Cost": f"${table['dollars']:,.2f}, at ${plan.machine.dollars_per_hour:.2f} an hour, "
        "with each session's start and end",
    }
    pairs = zip(plan.recipe.stages, plan.stage_tokens, strict=True)
    stages = (_stage_line(plan, stage, tokens) for stage, tokens in pairs)
    return "\n".join(
        [
            f"{_name(plan)} on {plan.machine}, for {plan.budget}. {_basis(plan)}.",
            *(f"  {label:<12}{value}" for label, value in rows.items()),
            "Stages:",
            *(f"  {number}. {line}" for number, line in enumerate(stages, start=1)),
        ]
    )


def comparison(plans: list[Plan], hours: float) -> str:
    rows = [("Model", "Parameters", "Tokens", "Passes", "Hours", "Cost", "Loss", "")]
    for plan in plans:
        loss, notes = plan.predicted_loss, []
        if not plan.fits:
            notes.append("does not fit")
        if plan.overfits:
            notes.append(f"overfits after about {plan.useful_passes:.0f} passes")
        if plan.measured:
            notes.append("measured speed")
        counts = (
            format_count(plan.parameters),
            format_count(plan.tokens),
            format_ratio(plan.passes),
        )
        spent = (_hours(plan), f"${plan.dollars(hours):,.2f}")
        is_meaningful = loss is not None and loss < math.log(plan.vocab_size)
        shown = f"{loss:.2f}" if is_meaningful else ""
        rows.append((_name(plan), *counts, *spent, shown, "; ".join(notes)))
    first = replace(plans[0], measured=None)
    return f"{first.budget} on {first.machine}. {_basis(first)}.\n{format_table(rows, indent=2)}"


def describe_price(machine: Machine, on_modal: bool) -> str | None:
    price = f"${machine.dollars_per_hour:.2f} an hour"
    if on_modal:
        return (
            f"{price} is Modal's list price of 2026, with cores and memory. The commands ask for "
            "today's: if it is higher, the run pauses at its --max-dollars until you raise that."
        )
    if machine.own_price:
        return f"{price} is for all {machine.count} cards together." if machine.count > 1 else None
    return (
        f"{price} is typical, and some offers are twice that. Plan again with your own "
        "--dollars-per-hour, since the limits below hold only at that price."
    )


def describe_source(plan: Plan, scale: float | None, source_tokens: float | None) -> str | None:
    """`source_tokens` is what --source holds: infinite if that is not known."""
    tokens = f"{format_count(plan.train_tokens)} tokens"
    if source_tokens is not None and math.isfinite(source_tokens):
        held = f"By its size, the source holds about {format_count(source_tokens)} tokens"
        is_cut = source_tokens >= plan.train_tokens + 1
        return f"{held}, of which --scale takes {tokens}." if is_cut else f"{held}."
    if source_tokens is not None or plan.recipe.data.source:
        guess = f"The source is taken to hold {tokens}. If it has fewer, say so with --scale."
        return None if scale else guess
    if plan.recipe.drafter:
        return f"The prompts are {tokens} of {DRAFT_SOURCE}. For your own, give --source."
    if not find_size(plan.recipe.size).needs_gpu:
        return (
            f"{plan.recipe.size} is for trials on a CPU. Without a --source it reads Python's "
            "standard library, as this plan does."
        )
    return f"The data is taken to be {tokens} of FineWeb-Edu. For your own, give --source."


def _stage_line(plan: Plan, stage: Stage, tokens: float) -> str:
    shape, fit = plan.recipe.step_shape(stage), plan.fit(stage)
    rates = (
        " at mask rates {:g} to {:g}".format(*stage.mask_rates)
        if stage.mask_rates != (0, 1)
        else ""
    )
    spread = f" stretched to {shape.span * stage.stretch:,.0f}" if stage.stretch > 1 else ""
    micro = f"micro-batch {fit.rows}" if fit else "does not fit"
    if fit and fit.recompute:
        micro += ", recomputed"
    return (
        f"to {stage.until:>4.0%}  {stage.objective}{rates}, span {shape.span:,}{spread}, {micro}: "
        f"{format_count(tokens)} tokens at {plan.tokens_per_second(stage):,.0f} a second"
    )


def _hours(plan: Plan) -> str:
    return f"{plan.hours:,.0f}" if plan.hours >= 100 else f"{max(plan.hours, 0.001):.3g}"


def format_ratio(number: float) -> str:
    if number < 0.001:
        return "under 0.001"
    return f"{number:.0f}" if number >= 10 else f"{number:.2g}"


def format_count(number: float) -> str:
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= 0.9995 * scale:
            return f"{number / scale:.3g}{suffix}"
    return f"{number:.0f}"
