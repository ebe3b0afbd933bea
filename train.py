"""Train for one session on prepared data, alone or under torchrun. The same command resumes.

    python train.py --data-dir data/books --ckpt-dir checkpoints/books --size tiny

This is `clanker train`, whose flags are in clanker/runs/options.py. Its steps, under clanker/:

1. runs/opening.py        open_run         resolve the recipe and budget, find the newest checkpoint
2. training/assembly.py   run_session      build the model and optimizer, and restore their state
3. training/session.py    Session.train    the loop: step, save, validate, decide whether to stop
4. training/ending.py     Ending.conclude  finish the last save and upload, print what to type next

The network is model/network.py, and the losses are in model/objectives/.
"""

from clanker.cli.main import main

if __name__ == "__main__":
    main("train")
