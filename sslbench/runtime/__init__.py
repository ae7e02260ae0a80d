"""Errors, settings, devices, processes, signals, files and logging."""
