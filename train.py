"""Train for one session on prepared data, alone or under torchrun. The same command resumes.

    python train.py --data-dir data/books --ckpt-dir checkpoints/books --size tiny

This is `clanker train`. Its flags are in run_control/options.py, and its steps are, under clanker/:

1. run_control/opening.py  open_run         resolve the recipe, get the checkpoint and the data
2. training/assembly.py    run_session      build the model and optimizer, and restore their state
3. training/session.py     Session.train    the loop: step, save, validate, decide whether to stop
4. training/ending.py      Ending.conclude  finish the last save and upload, say what to type next

The network is model/network.py, and the losses are in model/objectives/.
"""

from clanker.cli.main import main

if __name__ == "__main__":
    main("train")
