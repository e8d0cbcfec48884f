"""Every trainer's settings. They lie below the trainers, so that each part of a run can be typed on them."""
