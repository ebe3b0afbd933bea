"""What `plan` tells the user to type, in the order in which to type it."""

import math
from collections.abc import Callable

from clanker.devices.gpu_specs import FREE_EGRESS_GIB
from clanker.hub_mirror.options import MirrorOptions
from clanker.planning.advice import MIN_STEPS, Advice, worthwhile
from clanker.planning.command_line import Commands
from clanker.planning.estimate import Plan
from clanker.planning.quote import Quote, is_untuned, sweep_limit
from clanker.planning.render import format_count
from clanker.serialization.tables import Table

_EGRESS_SHARE = 0.8  # of the free allowance; the rest is for best weights and last uploads


def command_table(commands: Commands | None) -> Table:
    """The commands, and what the run costs: less than the plan, where its budget is cut."""
    quote = commands and commands.quote
    return {
        "command": commands and commands.run,
        "command_dollars": quote and round(quote.plan.dollars(quote.venue.session_hours), 2),
        "max_dollars": quote and quote.run_limit,
        "smoke_command": commands and commands.smoke,
        "sweep_command": commands and commands.sweep,
    }


def describe_commands(plan: Plan, commands: Commands, verb: str = "run") -> str:
    """It ends with the run's own command."""
    quote = commands.quote
    lines = [_describe_cut(plan, quote)]
    if quote.is_long:
        steps = [*_trials(commands), _mirror(quote), _on_exit(quote)]
        lines += ["Before so long a run:", *(f"- {step}" for step in steps)]
    limit = f"${quote.run_limit:,.2f} at most"
    if commands.smoke:
        limit = f"${quote.total:,.2f} at most, with the above"
    return "\n".join([*filter(None, lines), f"To {verb} it, for {limit}:", f"  {commands.run}"])


def describe_advice(advice: Advice, commands_for: Callable[[Plan], Commands]) -> str:
    """It ends with the command of the chosen plan."""
    scratch, drafted, paragraphs = advice.from_scratch, advice.drafted, []
    if scratch:
        size, data = scratch.recipe.size, f"{format_count(scratch.train_tokens)} tokens of data"
        verdict = f"For a model of your own, {size} gives the best one for this budget and {data}."
        if advice.is_short_of_data:
            verdict = f"No size makes a good model from scratch on {data}; {size} is the least bad."
        steps = describe_commands(scratch, commands_for(scratch), "train")
        paragraphs.append(f"\n{verdict}\n{steps}")
    if drafted:
        paragraph = (
            "\nTo make a pretrained model faster, train a drafter for it, which llama.cpp, vLLM, "
            "SGLang and transformers run. Any parent can stand in for this one. To teach it your "
            "text, use --recipe blocks --lora-rank 16. --recipe convert is better only if you want "
            "the parent unchanged, and also able to write by diffusion.\n"
            f"{describe_commands(drafted, commands_for(drafted), 'train')}"
        )
        paragraphs.insert(len(paragraphs) if advice.chosen is drafted else 0, paragraph)
    return "\n".join(paragraphs) or "Nothing fits this GPU. Try a smaller --seq-len."


def _describe_cut(plan: Plan, quote: Quote) -> str | None:
    """Why the command has less than the budget, if it has."""
    short = quote.plan
    if short.budget == plan.budget:
        return None
    dollars = short.dollars(quote.venue.session_hours)
    cut = f"the command is cut to {short.budget}, or ${dollars:,.2f}."
    if short.budget != worthwhile(plan).budget:
        return f"Your --dollars also pay for prep, any trials and a margin, so {cut}"
    if short.overfits:
        return f"Even {MIN_STEPS} steps would overfit this data, and {cut}"
    return f"Training past {format_count(short.tokens)} tokens would be wasted, so {cut}"


def _trials(commands: Commands) -> list[str]:
    plan, venue = commands.quote.plan, commands.quote.venue
    if commands.smoke is None:
        return [
            "Try it with --smoke, and tune it with a sweep. Those, and --on-exit, need a launcher: "
            "for their commands, plan with --source in place of --data-dir."
        ]
    trials = [f"Try ten real steps, a save and a load:\n    {commands.smoke}"]
    if commands.sweep:
        trials.append(
            "The learning rate is untuned. Run a sweep, and add the flag that it names to the run:"
            f"\n    {commands.sweep}"
        )
    elif is_untuned(plan):
        trials.append(
            "The learning rate is untuned. A sweep of it is left out, since it could cost "
            f"${sweep_limit(plan, venue):,.2f} more."
        )
    return trials


def _mirror(quote: Quote) -> str:
    """Modal's egress counts against the run's limit, so the uploads are kept to the free part."""
    flags, only_copy = "--hf-repo YOU/NAME", "this machine's disk"
    if quote.venue.on_modal:
        uploads = _EGRESS_SHARE * FREE_EGRESS_GIB * 2**30 / quote.plan.checkpoint_bytes
        minutes, only_copy = math.ceil(60 * quote.plan.hours / uploads), "Modal's volume"
        if minutes > MirrorOptions().mirror_minutes:
            flags += f" --mirror-minutes {minutes}"
    return f"Add {flags} to the run for a mirror on the Hub, or {only_copy} has the only copy."


def _on_exit(quote: Quote) -> str:
    if quote.venue.on_modal:
        return "It needs no --on-exit, since Modal stops billing when the run ends."
    billed = "A rented machine is still billed after the run, whatever the limit."
    if quote.plan.is_prepared:
        return f"{billed} Stop it yourself."
    return f"{billed} Add --on-exit with a command that stops it: docs/commands.md has some."
