"""Data that the user prepared, and the check that any data is the run's own."""

from dataclasses import dataclass
from pathlib import Path

from clanker.data.folder import DataFolder
from clanker.devices.probe import probe
from clanker.errors import DamagedError, UsageError
from clanker.run_control.options import TrainOptions
from clanker.run_control.request import DataEstimate, RunPlan, SessionRequest
from clanker.run_folder.run import RunFolder


@dataclass(frozen=True)
class GivenData:
    """The folder that --data-dir names, or else the one that the run last used."""

    path: Path | None

    def estimate(self, plan: RunPlan) -> DataEstimate:
        if self.path is not None and self.path.exists():
            check_data(DataFolder.open(self.path), plan)
        stored = plan.history.record
        meta = stored.data if stored else self.get(plan).meta
        return DataEstimate(meta.vocab_size, meta.train_tokens)

    def get(self, plan: RunPlan, deadline: float = 0.0) -> DataFolder:
        if self.path is not None:
            return DataFolder.open(self.path)
        if plan.history.record is None:
            raise UsageError("A new run needs --data-dir. `clanker prep` makes such a folder.")
        return DataFolder.open(Path(plan.history.record.data_dir))


def request_for(
    options: TrainOptions, ckpt_dir: Path, data_dir: Path | None, started: float
) -> SessionRequest:
    """What `clanker train` and `clanker.train` ask for."""
    gpus, deadline = probe(options.session.device), options.session.ends_at(started)
    folder, data = RunFolder(ckpt_dir), GivenData(data_dir)
    return SessionRequest(options, folder, data, gpus, deadline, data_dir=data_dir, started=started)


def check_data(data: DataFolder, plan: RunPlan) -> None:
    """Refuse data with another tokenizer than the parent's, or other tokens than the run's."""
    source, stored = plan.source, plan.history.record
    if source is not None and not source.shares_tokenizer(data.tokenizer_file):
        if not source.shares_tokenizer(data.tokenizer_file, plus_chat_markers=True):
            raise UsageError(
                f"{data.tokenizer_file} is not the tokenizer of {source.name}. "
                f"Prepare the data with --tokenizer {source.tokenizer_file}."
            )
        if plan.recipe.freezes_parent:
            raise UsageError(
                f"{source.name} has no tokens for chat, and a frozen parent cannot learn them. "
                "Start from its chat version, or train all its weights: --recipe blocks, with no "
                "--lora-rank."
            )
    if stored is None or data.meta.fingerprint == stored.data.fingerprint:
        return
    ours, theirs = stored.data.files, data.meta.files
    name = min((n for n in {*ours, *theirs} if ours.get(n) != theirs.get(n)), default="")
    raise DamagedError(
        f"{data.path / name} is not what this run was trained on: the data's fingerprint is "
        f"{data.meta.fingerprint[:12]}, and the run's is {stored.data.fingerprint[:12]}. "
        "Give the run's own data, or start another run."
    )
