"""TRL's PPO for any reward, and able to resume. It needs TRL 1.12."""
