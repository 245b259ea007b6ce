"""Turns logs and Flight Recorder dumps into the snapshot that the diagnosis reads."""
