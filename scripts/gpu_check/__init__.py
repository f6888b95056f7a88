"""The checks behind scripts/gpu-check. Outside `jobs`, only the standard library is used."""
