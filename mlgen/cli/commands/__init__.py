"""One module for each command. Its ``run`` takes the job's config."""
