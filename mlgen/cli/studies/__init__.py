"""From ``experiment=`` and the data settings to a study, with its images read and cut."""
