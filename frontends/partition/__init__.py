"""Partitions a tape into regions, and a region into its passes."""
