"""The mathematics: network, RoPE, attention, objectives and decoders.

Torch and NumPy only. Nothing here knows of files, clocks, ranks or clouds.
"""

from .attention import Spans, dense_attention, flash_attention, span_attention
from .batch import Batch, cut_spans, stretch_positions
from .config import NetworkConfig
from .decode.bidirectional import diffusion_decoder
from .decode.gaps import choose_lengths, lengths_for_rewriting, open_least_likely
from .decode.graphs import Graphs
from .decode.queries import Answer, Decoder, Draw, Layout, Prefill, Query
from .decode.runner import Runner, Task
from .decode.sequence import Decoding, OpenGap, Sampling, Shaper, Shaping
from .drafter.initialization import aim_heads, initialize_drafter, scale_features
from .drafter.loss import Drafting, Reading, count_passes
from .drafter.network import Drafter
from .flash import has_flash_3, use_flash_3
from .head import chunk_rows
from .initialization import initialize, initialize_adapter, random_network
from .kernels import Kernels
from .layer import Block
from .masking import Masking
from .network import Network, is_adapter_weight
from .objectives.base import Objective, Scoring, Training
from .objectives.block import BlockDiffusion
from .objectives.causal import Causal, causal_batch
from .objectives.diffusion import Diffusion, diffusion_batch
from .objectives.draft import Draft, DraftBatch, Example
from .rope import frequencies, rotations_of
