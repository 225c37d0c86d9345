"""New pairs that show a reward model its failures: REFORM, Crome, and sources that need no model."""
