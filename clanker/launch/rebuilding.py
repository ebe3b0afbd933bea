"""A run's data, when it is lost or damaged or its text has moved. The tokens' fingerprint decides.

It comes from the mirror if that has it. Otherwise it is prepared again, by the rules that made it.
"""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from clanker.console.log import log
from clanker.console.suggestions import run_command
from clanker.data.folder import META_FILE, TOKENIZER_FILE, DataFolder, DataMeta
from clanker.data.options import PrepOptions
from clanker.data.stored_options import StoredOptions
from clanker.errors import DamagedError, UsageError
from clanker.hub_mirror import fetching
from clanker.hub_mirror.history import History
from clanker.prep import specs
from clanker.serialization.manifest import verify_files

_REPAIR = "-repair"


@dataclass
class Rebuild:
    root: Path
    history: History
    meta: DataMeta  # of the run's data
    asked: PrepOptions  # which may name new places for its text
    workers: int | None
    deadline: float

    def verified_data(self, found: DataFolder | None) -> DataFolder:
        """`found` is a folder on this machine that has the run's fingerprint."""
        if any(self._pin(now) != self.meta.pins[then] for now, then in self._moves()):
            return self._prepare()  # only that shows whether the text is the same
        if found is None:
            return self._restore()
        try:
            found.verify()
        except DamagedError as error:
            log.warning("%s It is being rebuilt.", str(error).partition(" Restore")[0])
            self._repair(found, self._restore(beside=found))
        return found

    @cached_property
    def _options(self) -> StoredOptions:
        asked, kept = specs.absolute(self.asked), self.meta.options
        source, val_source = asked.source or kept.source, asked.val_source or kept.val_source
        return replace(kept, source=source, val_source=val_source)

    def _places(self) -> list[tuple[str, str]]:
        """Where each local source is now, and where it was."""
        now, then = specs.specs_of(self._options), specs.specs_of(self.meta.options)
        return [pair for pair in zip(now, then, strict=True) if not specs.is_hub(pair[0])]

    def _moves(self) -> list[tuple[str, str]]:
        return [(now, then) for now, then in self._places() if now != then]

    def _pin(self, spec: str) -> str:
        """The text's digest. A single file is hashed under the name that it had."""
        try:
            listing = specs.list_files(spec, self._options.suffix)
        except UsageError:
            raise self._no_text(f"The run's text, {spec}, is not on this machine.") from None
        old_name = Path(dict(self._places())[spec]).name
        return listing.digest([old_name] if Path(spec).is_file() else None)

    def _restore(self, beside: DataFolder | None = None) -> DataFolder:
        path = self.root / self.meta.key
        if beside is not None:
            path = self.root / (self.meta.key + _REPAIR)
        elif (path / META_FILE).exists():  # the same options, at another revision of their source
            path = self.root / f"{self.meta.key}-{self.meta.fingerprint[:8]}"
        if (snapshot := self.history.snapshot) is not None and fetching.has_data(snapshot.state):
            return fetching.fetch_data(snapshot.state, self.meta, path)
        return self._prepare(path)

    def _prepare(self, path: Path | None = None) -> DataFolder:
        from clanker.data.tokenizer import Tokenizer
        from clanker.prep.prepare import PrepJob, prepare
        from clanker.prep.workspace import OtherTokensError

        meta, options = self.meta, self._options
        pins = meta.pins | {now: self._pin(now) for now, _ in self._places()}
        changed = [(now, then) for now, then in self._places() if pins[now] != meta.pins[then]]
        if path is None or (changed and not path.name.endswith(_REPAIR)):
            path = self.root / f"{specs.data_key(options, pins)}-{meta.fingerprint[:8]}"
        definition = self.history.small_file(TOKENIZER_FILE)
        tokenizer = Tokenizer(definition.decode()) if definition else None
        expected = meta.files if changed else None
        log.info("Rebuilding the run's data in %s.", path)
        job = PrepJob(options, self.workers, self.deadline, pins, tokenizer, meta.chat, expected)
        try:
            folder = prepare(path, job)
            if not changed or folder.meta.fingerprint == meta.fingerprint:
                return folder
        except OtherTokensError:
            pass
        shutil.rmtree(path)
        now, then = changed[0]
        was = "its text" if now == then else then
        raise self._no_text(
            f"{now} does not give the tokens that this run has from {was}, and a run's data "
            "cannot change. The run needs its own text."
        )

    def _no_text(self, problem: str) -> UsageError:
        push = run_command("push", self.history.folder.path)
        return UsageError(
            f"{problem} Put it in its old place, name its new place with --source or --val-source, "
            f"or send the tokens with `{push} --mirror-data` from a machine that has them."
        )

    def _repair(self, damaged: DataFolder, fresh: DataFolder) -> None:
        """Replace only the damaged files, so that a failure on the way loses none of the others."""
        if fresh.meta.fingerprint != self.meta.fingerprint:
            raise DamagedError(
                f"{damaged.path} is damaged, and its source now gives other tokens. Restore the "
                "folder from a copy."
            )
        for name in damaged.meta.files:
            try:
                verify_files(damaged.path, damaged.meta.files, [name])
            except DamagedError:
                (damaged.path / name).unlink(missing_ok=True)  # it may be a link
                shutil.copyfile(fresh.path / name, damaged.path / name)
        shutil.rmtree(fresh.path)
