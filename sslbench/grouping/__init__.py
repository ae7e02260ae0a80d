"""The ``cluster`` command: groups images, and shows the groups."""
