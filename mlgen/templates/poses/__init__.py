"""How a template may lie on an image: the pose table, its warps, and their places."""
