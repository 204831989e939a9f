"""Finding classes among patches at unknown poses: the start from a graph, and re-seeding."""
