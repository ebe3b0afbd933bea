"""Values to and from bytes: text files, tables, manifests and hashes."""
