"""A small world in which true quality is known, for testing a repair from the labels through to the policy."""
