"""Turn text into a tokenizer and token shards. The same command resumes after an interruption.

    python prep.py --out-dir data/books --source books/ --vocab-size 8192

This is `clanker prep`, whose flags are in clanker/data/options.py. Its steps, under clanker/:

1. prep/specs.py          list_files    find the files that each --source names
2. prep/first_pass.py     first_pass    preview them, hold out validation text, train a tokenizer
3. prep/shard_writer.py   write_shards  tokenize on every core, and write the shards in order
4. prep/prepare.py        write_meta    write meta.json, which marks the folder as complete

Each input format (text, JSON, CSV, Parquet, ...) is a module in clanker/prep/formats/.
"""

from clanker.cli.main import main

if __name__ == "__main__":
    main("prep")
