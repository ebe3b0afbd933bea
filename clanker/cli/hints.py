"""What to type instead, for a user who tries the words of another trainer."""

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
    ("--scale", "--source --data --dataset", "It is in billions of tokens. Or give --data-dir."),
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
_RESUMING = "The command that started a run also goes on with it."


def explain_usage(error: click.ClickException) -> str:
    """Click's own guesses go by spelling, and offer --run for --lr."""
    if isinstance(error, click.NoSuchOption) and (hint := _instead_of(error)):
        return f"There is no option {error.option_name}. {hint}".rstrip()
    parameter = error.param if isinstance(error, click.BadParameter) else None
    if parameter and parameter.name == "lr_scale" and "," in error.message:
        return f"{error.format_message()} To try several values, run a sweep."
    return error.format_message()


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


def refuse_usual_command(name: str) -> None:
    if name in _COMMANDS:
        raise UsageError(f"There is no command {name}. Use `{_COMMANDS[name]}`.")
