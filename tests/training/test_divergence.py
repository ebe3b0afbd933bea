"""A loss that blows up and stays finite is rolled back, and a healthy one never is."""

import math
import random
import shutil

import pytest
import torch

import clanker as api
from clanker.run_control.health import has_diverged, observe
from clanker.run_folder.records import ScoredBatch
from clanker.run_folder.run import RunFolder
from clanker.training.engines.pytorch.engine import TorchEngine
from tests.support.commands import KILL, STEP, WAIT_FOR_SAVES, before_call, clanker, start_ranks
from tests.support.runs import logged, status, steps_on_disk

REPO = "you/name"
ROWS = 4  # a step
UNIFORM = math.log(300)
SESSION = "clanker.training.session:Session"


def wreck(condition):
    """A hook whose update wrecks the weights, if `condition` holds of `row` and `step`."""
    return (
        "import clanker.training.engines.pytorch.engine as engine\n"
        "update, now = engine.TorchEngine.step, {}\n"
        + WAIT_FOR_SAVES
        + before_call(
            f"{SESSION}._step",
            "now.update(row=args[0].counters.rows, step=args[0].counters.step + 1)\n"
            "now.update(rollbacks=args[0]._rollbacks)",
        )
        + "def wrecking(self, *arguments):\n"
        "    outcome = update(self, *arguments)\n"
        f"    if eval({condition!r}, now):\n"
        "        noise = torch.Generator().manual_seed(0)\n"
        "        for weight in self.network.parameters():\n"
        "            weight.data.add_(5 * torch.randn(weight.shape, generator=noise))\n"
        "    return outcome\n"
        "engine.TorchEngine.step = wrecking\n"
    )


def bad_rows(step):
    return wreck(f"row == {ROWS * (step - 1)}")


@pytest.fixture
def train(train):
    return [*train, "--steps", 60, "--ckpt-every", 5]


@pytest.fixture
def rolled_back(made_once, train):
    """A run that met bad rows at step 24, and was not interrupted."""

    def make(folder):
        clanker(*train, "--ckpt-dir", folder / "run", hook=bad_rows(24)).ok()

    return made_once("rolled-back", make) / "run"


def newest(run):
    return RunFolder(run).checkpoints()[0].record


def test_a_blow_up_goes_back_with_half_the_rate_and_past_its_rows(train, run, hub, tmp_path):
    clanker(*train, "--ckpt-dir", tmp_path / "twin").ok()
    mirror = ["--hf-repo", REPO, "--mirror-minutes", 0]
    result = clanker(*train, *mirror, hook=bad_rows(25), env=hub.env()).ok()
    said = "The loss diverged at step 26"
    assert said in result.err and "back to step 20" in result.err  # step 25 held the wreck
    assert said in clanker("status", run).ok().out
    clanker("report", run).ok()
    assert said in (run / "report.html").read_text()
    rates, twin_rates = dict(logged(run, "lr")), dict(logged(tmp_path / "twin", "lr"))
    assert rates == {step: rate / (2 if step > 20 else 1) for step, rate in twin_rates.items()}
    assert [step for step, _ in logged(run)] == list(range(1, 61))
    assert max(loss for step, loss in logged(run) if step > 20) < 1.5 * UNIFORM
    assert newest(run).counters.rows >= ROWS * (60 + 6)
    published = hub.files(REPO)["model.safetensors"]
    assert published == (run / "step-00000060/weights-00000.safetensors").read_bytes()
    assert 25 not in hub.steps(REPO) and 25 not in steps_on_disk(run)


@pytest.mark.parametrize(
    "kill",
    [
        before_call("clanker.training.session:roll_back", KILL),
        before_call(
            "clanker.training.saver:Saver.prune", f"if args[0].newest.record.rollbacks: {KILL}"
        ),
        before_call(STEP, f"if now['step'] == 23 and now['row'] > {ROWS * 23}: {KILL}"),
        before_call(STEP, "if now['step'] == 28: os.kill(os.getpid(), signal.SIGTERM)"),
    ],
    ids=["before it", "in it", "after it", "a stop while in doubt"],
)
def test_a_rollback_survives_a_kill(train, run, rolled_back, kill):
    assert clanker(*train, hook=bad_rows(24) + kill).code != 0
    clanker(*train, hook=bad_rows(24)).ok()
    assert len(newest(run).rollbacks) == 1
    assert status(run).weights_sha256 == status(rolled_back).weights_sha256
    assert logged(run) == logged(rolled_back)


@pytest.mark.parametrize(("step", "back_to"), [(1, 0), (60, 55)])
def test_a_blow_up_in_the_first_or_the_last_update_is_caught(train, run, step, back_to):
    clanker(*train, hook=wreck(f"step == {step} and not rollbacks")).ok()
    assert [rollback.to_step for rollback in newest(run).rollbacks] == [back_to]
    assert status(run).state == "finished" and status(run).loss < UNIFORM


def test_a_blow_up_that_then_overflows_is_rolled_back_too(train, run):
    overflow = "if now['step'] > 25 and not now['rollbacks']: args[1].weights[0] = float('nan')"
    clanker(*train, "--stop-at-step", 40, hook=bad_rows(23) + before_call(STEP, overflow)).ok()
    assert [rollback.to_step for rollback in newest(run).rollbacks] == [20]


def test_after_three_tries_the_run_stops_with_its_good_weights(train, run, hub):
    clanker(*train, "--stop-at-step", 20).ok()
    good = status(run).weights_sha256
    result = clanker(*train, "--hf-repo", REPO, hook=wreck("step == 23"), env=hub.env())
    assert result.code == 1 and result.err.count("Training resumes at half") == 3
    assert (status(run).state, status(run).step, status(run).weights_sha256) == ("failed", 20, good)
    assert clanker("status", REPO, "--json", env=hub.env()).json()["weights_sha256"] == good
    assert "model.safetensors" not in hub.files(REPO)
    clanker(*train, "--hf-repo", "none").refused("stopped for good", "--init-from")
    assert status(run).state == "failed"


@pytest.mark.slow
def test_doubtful_weights_are_not_published_and_another_machine_rolls_them_back(train, run, hub):
    train = [*train, "--hf-repo", REPO]
    clanker(*train, "--stop-at-step", 20, env=hub.env()).ok()
    published = hub.files(REPO)["model.safetensors"]
    for stop in (24, 26, 28):
        clanker(*train, "--stop-at-step", stop, hook=bad_rows(22), env=hub.env()).ok()
    assert (hub.files(REPO)["model.safetensors"], hub.steps(REPO)) == (published, [20, 28])
    shutil.rmtree(run)
    hub.squash_under_readers(REPO)  # as the session's own uploader may, beside the rollback
    assert "back to step 20" in clanker(*train, env=hub.env()).ok().err
    assert status(run).state == "finished" and status(run).loss < UNIFORM


@pytest.mark.slow
def test_all_ranks_roll_back_together(train, run, rolled_back):
    for rank in start_ranks(2, *train, hooks=dict.fromkeys([0, 1], bad_rows(24))):
        rank.wait().ok()
    assert dict(logged(run)) == pytest.approx(dict(logged(rolled_back)), rel=1e-2)


def few_scored_tokens(draw):
    rate = draw.uniform(0.001, 1)
    return sum(draw.expovariate(1 / 3) / rate for _ in range(4) if draw.random() < rate) / 4


HEALTHY = {
    "few scored tokens": lambda draw, step: few_scored_tokens(draw),
    "a heavy tail": lambda draw, step: draw.lognormvariate(0.5, 1),
    "near zero": lambda draw, step: draw.lognormvariate(-4, 1.5),
    "a start above a uniform guess": lambda draw, step: draw.gauss(3 + 20 / (1 + step / 50), 0.2),
    "spikes that heal": lambda draw, step: 9 if step % 500 > 493 else draw.gauss(3, 0.05),
    "a harder stage": lambda draw, step: draw.gauss(0.5 if step < 2000 else 6, 0.1),
}


def first_divergence(loss_at, steps=4000, seed=0, harm=lambda step: 0):
    """`harm` is what the weights of that step add to the loss of any batch, an old one too."""
    draw, history = random.Random(seed), None
    for step in range(steps):

        def score_again(batch, step=step):
            return batch.loss + harm(step) - harm(batch.step)

        batch = ScoredBatch(step, step, loss_at(draw, step) + harm(step))
        history = observe(history, step // 2000, batch, 300, score_again)
        if has_diverged(history):
            return history.suspect_since
    return None


@pytest.mark.parametrize("stage_start", [0, 2000])
@pytest.mark.parametrize("update", range(1, 11))
def test_a_blow_up_in_any_of_a_stages_first_updates_is_a_divergence(stage_start, update):
    def harm(step):
        return min(max(step - stage_start - update + 1, 0) * 3.6, 9)

    found = first_divergence(lambda draw, step: draw.uniform(0.3, 0.7), 2100, harm=harm)
    assert found == stage_start + update + 1


def test_a_climb_from_the_first_step_is_a_divergence():
    assert first_divergence(lambda draw, step: 0.4, 100, harm=lambda step: 0.05 * step) < 30


@pytest.fixture
def tune(_trained, data, tmp_path):
    """A few steps of single short rows, whose losses differ widely."""

    def run(name, steps, **options):
        flags = {"init_from": str(_trained), "batch": 1, "seq_len": 32, "val_every": 0}
        return api.train(data, tmp_path / name, steps=steps, **flags | options)

    return run


@pytest.mark.parametrize(
    "update", [1, 3, 5, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 4, 6, 7, 8, 9, 10))]
)
def test_a_fine_tune_that_blows_up_early_is_rolled_back_and_so_is_its_retry(
    tune, monkeypatch, update
):
    step, wrecks = TorchEngine.step, []

    def wrecking(self, batch, shape, lr_scale, before):
        outcome = step(self, batch, shape, lr_scale, before)
        if before + 1 == update and len(wrecks) < 2:  # to a uniform guess, far under the ceiling
            wrecks.append(torch.nn.init.zeros_(self.network.head))
        return outcome

    monkeypatch.setattr(TorchEngine, "step", wrecking)
    ended = tune("run", max(update, 5), batch=8)
    assert (ended.state, ended.divergences) == ("finished", 2) and ended.loss < UNIFORM / 2


@pytest.mark.slow
def test_a_hundred_healthy_fine_tunes_raise_no_alarm(tune):
    recipes = [{"recipe": name} for name in ("adapt", "blocks", "causal")]
    recipes.append({"recipe": "adapt", "lora_rank": 4})
    for seed in range(100):
        ended = tune(str(seed), 16, seed=seed, **recipes[seed % 4])
        assert (ended.state, ended.divergences) == ("finished", 0), seed


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_loss_is_never_a_divergence(kind):
    assert first_divergence(HEALTHY[kind]) is None
    assert not any(first_divergence(HEALTHY[kind], 150, seed) for seed in range(1, 21))


def test_a_jump_and_a_slow_climb_are_divergences():
    assert first_divergence(lambda draw, step: draw.gauss(3 if step < 500 else 5, 0.1)) == 501
    assert first_divergence(lambda draw, step: 0.02 if step < 500 else 2) == 501
    climb = first_divergence(lambda draw, step: draw.gauss(3 + max(step - 500, 0) / 300, 0.05))
    assert 700 < climb < 900
