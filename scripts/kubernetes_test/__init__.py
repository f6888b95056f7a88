"""The part of scripts/test-kubernetes that runs inside the private namespaces."""
