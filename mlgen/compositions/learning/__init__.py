"""Learning a library, layer after layer."""
