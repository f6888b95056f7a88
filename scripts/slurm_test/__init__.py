"""Tests the Slurm hooks on a real cluster. Run it with scripts/test-slurm."""
