"""Turns text into token shards, and those into batches. Start reading at `cache.open_corpus`.

`formats/` reads files, `ingest/` tokenises them into the folder that `store/` defines, and `sampling/` cuts batches.
"""
