"""Defines a prepared folder on disk: its shards, its manifest and the records of the jobs that fill it."""
