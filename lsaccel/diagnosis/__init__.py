"""The checks behind `lsaccel doctor`."""
