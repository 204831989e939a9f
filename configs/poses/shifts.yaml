# Every whole-pixel translation.
shifts: true
