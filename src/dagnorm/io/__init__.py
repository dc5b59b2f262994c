"""Readers and writers of plain arrays and records. Each type builds itself from those."""
