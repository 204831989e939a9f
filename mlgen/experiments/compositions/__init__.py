"""A run of the composition learner, and the studies of Macak and Drbohlav."""
