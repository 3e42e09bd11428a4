"""Partitions a tape into regions."""
