"""Train on this machine, from raw text to checkpoints. The same command starts and resumes a run.

    python a100_train.py --size 08b --hours 12

It runs on any GPU, or a CPU.
This is `clanker launch`, whose flags are in clanker/launch/options.py. Its steps, under clanker/:

1. launch/launcher.py      launch           check the flags, name the run, find the GPUs
2. run_control/opening.py  open_run         resolve the recipe, get the checkpoint and the data
3. prep/prepare.py         prepare          within step 2, tokenize the text if needed (prep.py)
4. training/assembly.py    run_session      train until the time is up, on every GPU (train.py)
5. training/ending.py      Ending.conclude  finish the last save and upload, say what to type next

--chain repeats them until the budget is spent (launch/chain.py). modal_app.py runs them on Modal.
"""

from clanker.cli.main import main

if __name__ == "__main__":
    main("launch")
