"""What to type instead, after a slip or a guess from another trainer's words."""

import difflib
from collections.abc import Sequence

import click

from clanker.errors import UsageError

# Each of our options, the names that are tried for it, and what the user needs to know of it.
_OPTIONS = (
    ("--lr-scale", "--lr --learning-rate", "It multiplies the recipe's own learning rates."),
    ("--budget-hours", "--epochs --num-train-epochs", "Or give --tokens or --steps."),
    ("--steps", "--max-steps", ""),
    ("--batch", "--batch-size", "It counts the rows of a step, over all GPUs."),
    ("--init-from", "--model --model-name --model-name-or-path --parent", ""),
    ("--source", "--data --dataset --text", "A Hub dataset is written as hf:org/name."),
    ("--data-dir", "--source --data --dataset", "It names a folder that `clanker prep` made."),
    ("--seq-len", "--context --max-length --max-seq-len", ""),
    ("--max-dollars", "--dollars", "`clanker plan --dollars` turns money into a budget."),
    ("--dollars", "--max-dollars --budget", ""),
    ("--max-new-tokens", "--max-tokens --max-length", ""),
)
_COMMANDS = {
    "convert": "clanker launch --recipe convert --init-from MODEL",
    "finetune": "clanker launch --recipe blocks --init-from MODEL",
    "generate": "clanker sample MODEL",
    "list": "clanker runs",
}
_RESUMING = "The command that started a run also resumes it."
_EXTRA_ARGUMENTS = {
    "sweep": "Separate the values with commas, as in --lr-scale 0.5,1,2.",
    "sample": "Give the text with --prompt.",
}
_RECIPE_FIELDS = {
    **{name: name for name in ("batch", "seq_len")},
    **{name: f"model.{name}" for name in ("d_model", "n_layers", "n_heads", "n_kv_heads", "d_ff")},
}


def explain_usage(error: click.ClickException) -> str:
    """Click's own guesses go by spelling, and offer --run for --lr."""
    if isinstance(error, click.NoSuchOption) and (hint := _instead_of(error)):
        return f"There is no option {error.option_name}. {hint}".rstrip()
    message = error.format_message()
    if isinstance(error, click.UsageError) and error.ctx:
        return f"{message} {_advice(error, error.ctx.command)}".rstrip()
    return message


def _advice(error: click.UsageError, command: click.Command) -> str:
    is_sweep = command.name == "sweep"
    if isinstance(error, click.BadParameter) and isinstance(option := error.param, click.Option):
        is_list = "," in error.message and "is not a valid" in error.message
        if is_list and is_sweep and option.name in _RECIPE_FIELDS:
            return f"To try several values, write --set {_RECIPE_FIELDS[option.name]}=X,Y."
        if is_list and option.name == "lr_scale":
            return "To try several values, run a sweep."
        return f"({option.help})"
    if "unexpected extra argument" in error.message:
        return _EXTRA_ARGUMENTS.get(str(command.name), "")
    return ""


def _instead_of(error: click.NoSuchOption) -> str | None:
    offered = {name for each in error.ctx.command.params for name in each.opts} if error.ctx else ()
    typed = error.option_name.replace("_", "-")
    if typed in offered:
        return f"Use {typed}."
    if typed.startswith("--resume") and "--ckpt-every" in offered:
        return _RESUMING
    for ours, tried, note in _OPTIONS:
        if ours in offered and typed in tried.split():
            return f"Use {ours}. {note}"
    return None


def unknown_command(name: str, commands: Sequence[str]) -> UsageError:
    close = _COMMANDS.get(name) or next(
        (f"clanker {each}" for each in difflib.get_close_matches(name, commands)), None
    )
    advice = f"Try `{close}`." if close else "`clanker --help` lists them."
    return UsageError(f"There is no command {name}. {_RESUMING if name == 'resume' else advice}")
