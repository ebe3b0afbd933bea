import pytest
import torch

from clanker.model import Network
from clanker.run_folder.tensors import read_tensors
from clanker.training.engines.pytorch import pinned
from clanker.training.engines.pytorch.pinned import empty_pinned
from clanker.training.engines.pytorch.state import TrainingState
from tests.support.networks import small_network


@pytest.fixture
def slabs(monkeypatch):
    """The sizes that are asked for. Only a machine with a GPU can really pin them."""
    sizes = []

    def allocate(count):
        sizes.append(count)
        return torch.empty(count, dtype=torch.uint8, device="meta" if count > 1e6 else "cpu")

    monkeypatch.setattr(pinned, "_pinned_bytes", allocate)
    return sizes


def test_a_state_goes_through_shared_slabs_to_its_files_unchanged(slabs, monkeypatch, tmp_path):
    monkeypatch.setattr(pinned, "_SLAB_BYTES", 8000)  # some weights are larger, and most smaller
    monkeypatch.setattr("clanker.training.engines.pytorch.state.empty_on_host", empty_pinned)
    weights = small_network().state_dict()
    state = TrainingState(weights, {"odd": torch.arange(3).bfloat16(), "count": torch.tensor(7)})
    state.copy_to(copy := state.empty_on_host())
    written = dict(read_tensors(tmp_path / name for name in copy.write(tmp_path)))
    torch.testing.assert_close(written, dict(state), rtol=0, atol=0)
    assert 1 < len(slabs) < len(weights)


def test_torchs_rounding_to_powers_of_two_wastes_little_at_08bs_widths(slabs):
    config = small_network().config
    widths = {"d_model": 1536, "d_ff": 4096, "n_heads": 16, "n_kv_heads": 16, "head_dim": 96}
    config = type(config)(65_536, 65_535, n_layers=20, **widths)
    tensors = 2 * list(Network.empty(config, torch.device("meta")).parameters())
    empty_pinned(tensors)
    locked = sum(1 << (size - 1).bit_length() for size in slabs)
    assert locked < 1.1 * sum(tensor.nbytes for tensor in tensors)
