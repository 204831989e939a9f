# One pose: the template as it is, at the centre of the patch.
shifts: false
