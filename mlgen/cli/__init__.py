"""The command line: Hydra entry points that turn a config into objects."""
