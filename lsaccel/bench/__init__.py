"""Words per second and kernel times: what `lsaccel bench` runs."""
