"""The only importer of TRL: trainers, their configs and flags, callbacks and collators."""
