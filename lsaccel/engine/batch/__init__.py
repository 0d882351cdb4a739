"""A batch of sentences as packed rows, on the host and on the device."""
