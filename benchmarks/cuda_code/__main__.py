"""The kernels of a training step and of a decoding pass on an A100 and an H100, without a GPU.

They are emitted by inductor, compiled by Triton, counted, and interpreted against fp32. That takes
torch's CUDA build, so the first run installs it into .venv-cuda. docs/gpu.md explains the figures.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.cuda_code.environment import ROOT, prepared_python
from benchmarks.reporting import parser, show
from benchmarks.workload import NAMES

_VOCAB_SIZE = 2048


def main() -> None:
    options = parser(__doc__)
    cards, parts = ["A100", "H100"], ["count", "interpret", "decode"]
    options.add_argument("--cards", nargs="+", choices=cards, default=cards)
    options.add_argument("--parts", nargs="*", choices=parts, default=parts)
    workloads = ["08b", "blocks", "convert"]
    options.add_argument("--workloads", nargs="+", choices=NAMES, default=workloads)
    options.add_argument(
        "--corpus", type=Path, help="also train a narrow model on this folder of text"
    )
    options.add_argument(
        "--python",
        default=os.environ.get("CLANKER_CUDA_PYTHON"),
        help="an environment's Python that has torch's CUDA build, numpy, safetensors and click "
        "(or CLANKER_CUDA_PYTHON)",
    )
    options.add_argument("--handed-over", type=Path, help=argparse.SUPPRESS)
    asked = options.parse_args()
    if asked.handed_over:
        from benchmarks.cuda_code.measure import measure

        show(measure(asked, asked.handed_over if asked.corpus else None), asked.json)
        return
    if asked.python and not shutil.which(asked.python):
        options.error(f"--python {asked.python} is not a program.")
    python = (
        Path(shutil.which(asked.python) or "").absolute() if asked.python else prepared_python()
    )
    with tempfile.TemporaryDirectory() as scratch:
        data_dir = Path(scratch, "data")
        if asked.corpus:  # here, where prep's packages are installed
            from benchmarks.trial import prepare_corpus

            prepare_corpus(asked.corpus, data_dir, _VOCAB_SIZE)
        command = [str(python), "-m", __package__, *sys.argv[1:], f"--handed-over={data_dir}"]
        sys.exit(subprocess.call(command, cwd=ROOT))


if __name__ == "__main__":
    main()
